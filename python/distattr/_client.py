"""The service's client, over Connect's JSON protocol."""

from __future__ import annotations

import base64
import gzip
import http.client
import json
import os
import random
import ssl
import time
import urllib.parse
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from . import _errors, _model
from ._views import Head, RankView, Ref, as_ref, head_from, rank_view_from

if TYPE_CHECKING:
    from torch.export import ExportedProgram

#: As a version to read: the one that agents follow.
ACTIVE = 0
#: As a version to read: the newest.
LATEST = -1

Json = dict[str, Any]

_WRITES = {"PutProgram", "UpdateAttrs", "Activate", "DeleteProgram", "Prune", "Repair"}
#: The service of each method that is not ProgramService's.
_SERVICES = {"Search": "SearchService"}
_LONGEST_POLL = 30


class Client:
    """Calls distattrd servers that share one store. It is safe to share between threads.

    `server` is a URL, or several with commas between; the default is
    $DISTATTR_SERVER, or else the local server. `token` defaults to
    $DISTATTR_TOKEN. A call that finds no server is repeated on the others for
    `patience` seconds; writes carry a request id, so each applies once.
    `timeout` bounds the wait for one answer.
    """

    def __init__(
        self,
        server: str | None = None,
        *,
        token: str | None = None,
        tls: ssl.SSLContext | None = None,
        patience: float = 30,
        timeout: float = 300,
    ) -> None:
        self._servers = []
        for address in (server or os.environ.get("DISTATTR_SERVER") or "http://127.0.0.1:7420").split(","):
            url = urllib.parse.urlsplit(address.strip() if "://" in address else "http://" + address.strip())
            if url.scheme not in ("http", "https") or not url.hostname:
                raise ValueError(f"{address!r} is no server; write one as in http://127.0.0.1:7420")
            self._servers.append(url)
        self._next = random.SystemRandom().randrange(len(self._servers))
        self._headers = {"Content-Type": "application/json", "Connect-Protocol-Version": "1", "Accept-Encoding": "gzip"}
        if token := (os.environ.get("DISTATTR_TOKEN", "") if token is None else token).strip():
            self._headers["Authorization"] = "Bearer " + token
        self._tls, self._patience, self._timeout = tls, patience, timeout

    def call(self, method: str, **request: Any) -> Json:
        """Makes any unary call, such as `call("Explain", name="llama", tensor="logits")`.

        The request and the answer are protobuf JSON, in which 64-bit integers
        come back as strings. Fields that are None are left out.
        """
        request = {key: value for key, value in request.items() if value is not None}
        if method in _WRITES and not request.keys() & {"requestId", "request_id"}:
            request["requestId"] = uuid.uuid4().hex
        body = json.dumps(request).encode()
        failures, deadline = 0, 0.0
        while True:
            index = self._next
            try:
                return self._post(self._servers[index], method, body)
            except _errors.Unavailable:
                self._next, failures = (index + 1) % len(self._servers), failures + 1
                deadline = deadline or time.monotonic() + self._patience
                if failures >= len(self._servers):
                    if time.monotonic() >= deadline:
                        raise
                    time.sleep(min(0.05 * failures, 1))

    def _post(self, url: urllib.parse.SplitResult, method: str, body: bytes) -> Json:
        host, port = url.hostname or "", url.port
        service = _SERVICES.get(method, "ProgramService")
        connection = (
            http.client.HTTPSConnection(host, port or 443, timeout=5, context=self._tls)
            if url.scheme == "https"
            else http.client.HTTPConnection(host, port or 80, timeout=5)
        )
        try:
            connection.connect()
            connection.sock.settimeout(self._timeout)
            try:
                connection.request("POST", f"{url.path.rstrip('/')}/distattr.v1.{service}/{method}", body, self._headers)
            except (BrokenPipeError, ConnectionResetError):
                pass  # A server that refuses a long request stops reading it, but still answers.
            response = connection.getresponse()
            data = response.read()
        except ssl.SSLCertVerificationError as e:
            raise _errors.Error(f"{url.geturl()}: {e}") from e
        except (OSError, http.client.HTTPException) as e:
            raise _errors.Unavailable(f"no answer from {url.geturl()}: {e}", "unavailable") from e
        finally:
            connection.close()
        try:
            answer = json.loads(gzip.decompress(data) if response.getheader("Content-Encoding") == "gzip" else data)
        except ValueError:
            answer = None
        if isinstance(answer, dict) and response.status == 200:
            return answer
        if isinstance(answer, dict) and isinstance(answer.get("code"), str):
            raise _errors.from_server(answer)
        kind = _errors.Unavailable if response.status in (502, 503, 504) else _errors.Error
        raise kind(f"{url.geturl()} answered {method} with HTTP {response.status}: {data[:200]!r}")

    def push(
        self,
        name: str,
        model: str | os.PathLike[str] | bytes | ExportedProgram | None = None,
        plan: str | os.PathLike[str] | Mapping[str, Any] | None = None,
        *,
        if_version: int | None = None,
        message: str = "",
        activate: bool = True,
        force: bool = False,
        replace: bool = False,
    ) -> Ref:
        """Completes a model under a plan file, and stores it as the next version.

        `model` is a file's path or contents, the folder of a config.json, or an
        ExportedProgram, of which only the graph is sent; None keeps the stored
        graph. `plan` is a path, or the plan file as a dict. `force` stores a plan
        that does not fit, and `replace` drops the edits that the latest version has.
        """
        data = None if model is None else _model.packed(model)
        answer = self.call(
            "PutProgram",
            name=name,
            modelFile=data and base64.b64encode(data).decode(),
            planFile=plan_text(plan),
            complete=True,
            ifVersion=if_version,
            message=message,
            inactive=not activate,
            force=force,
            replace=replace,
        )
        return Ref(name, int(answer["version"]))

    def search(
        self,
        model: str | os.PathLike[str] | bytes | ExportedProgram | Ref,
        plan: str | os.PathLike[str] | Mapping[str, Any] | None = None,
        *,
        devices: int = 0,
        aim: Literal["time", "throughput"] = "time",
        top: int = 5,
    ) -> Json:
        """Finds the fastest plan that fits and keeps what `plan` states. Nothing is stored.

        `model` and `plan` are as for `push`, or `model` is the Ref of a stored
        program. With `devices` the search also chooses the mesh. It returns a
        SearchResult as protobuf JSON, in which "planFile" is the best plan's text.
        If nothing fits, the first of its "candidates" has a reason under "rejected".
        """
        source: Json = model._asdict() if isinstance(model, Ref) else {"modelFile": base64.b64encode(_model.packed(model)).decode()}
        result: Json = self.call("Search", **source, planFile=plan_text(plan), devices=devices, aim=aim, top=top)["result"]
        return result

    def update(self, name: str, shardings: Mapping[str, str], *, if_version: int | None, message: str = "") -> Ref:
        """Changes tensors' shardings, all or none. `if_version` must be the latest version, or None for any."""
        edits = [{"tensor": tensor, "tensorAttr": {"sharding": text}} for tensor, text in shardings.items()]
        answer = self.call("UpdateAttrs", name=name, edits=edits, ifVersion=if_version, message=message)
        return Ref(name, int(answer["version"]))

    def activate(self, name: str, version: int) -> None:
        """Makes a version the one that agents follow."""
        self.call("Activate", name=name, version=version)

    def delete(self, name: str, *, force: bool = False) -> None:
        """Drops a program. Without `force` that is refused while agents hold it."""
        self.call("DeleteProgram", name=name, force=force)

    def head(self, name: str) -> Head:
        """Returns a program's latest and active version."""
        return head_from(self.call("GetHead", name=name)["head"])

    def programs(self) -> list[Head]:
        """Returns every program's head, by name."""
        heads: list[Head] = []
        while True:
            page = self.call("ListPrograms", after=heads[-1].name if heads else "")
            heads += map(head_from, page["programs"])
            if not page["more"] or not page["programs"]:
                return heads

    def rank(self, program: str | Ref, rank: int) -> RankView:
        """Returns what one rank holds. A name alone means the active version."""
        return rank_view_from(self.call("GetRank", **as_ref(program)._asdict(), rank=rank))

    def wait(self, name: str, after: int, *, timeout: float | None = None) -> Head:
        """Returns once there is a version above `after`, or the program is deleted. Raises TimeoutError."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while True:
            seconds = max(1, round(min(deadline - time.monotonic(), _LONGEST_POLL, self._timeout / 2)))
            answer = self.call("WaitVersion", name=name, afterVersion=after, timeoutSeconds=seconds)
            if not answer["timedOut"]:
                return head_from(answer["head"])
            if time.monotonic() >= deadline:
                raise TimeoutError(f"program {name!r} has no version above {after} after {timeout} seconds")


def plan_text(plan: str | os.PathLike[str] | Mapping[str, Any] | None) -> str | None:
    if isinstance(plan, Mapping):
        return json.dumps(dict(plan), ensure_ascii=False)
    return None if plan is None else Path(plan).read_text(encoding="utf-8-sig")
