"""The package's exceptions."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


class Error(Exception):
    """The base of this package's exceptions.

    `code` is the server's Connect code, such as "failed_precondition", or empty
    if the server did not raise it. `details` maps the name of each of the
    server's details, such as "Report", to its fields in protobuf JSON.
    """

    def __init__(self, message: str, code: str = "", details: Mapping[str, Any] | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.details = dict(details or {})


class InvalidArgument(Error):
    """The server refused a program, a plan file or a request."""


class NotFound(Error):
    """There is no such program, version, tensor or rank."""


class Conflict(Error):
    """A conditional write named a version that is not the latest."""

    @property
    def latest(self) -> int:
        """The latest version."""
        return int(self.details.get("VersionConflict", {}).get("latest", 0))


class Unavailable(Error):
    """No server answered. A write that fails so may have happened."""


class AttachError(Error):
    """A rank's memory could not be had from the agent, or not in time."""


class LayoutError(Error):
    """Tensors are not sharded as a plan says, or their layout cannot be told for certain."""


_BY_CODE = {"invalid_argument": InvalidArgument, "not_found": NotFound, "aborted": Conflict, "unavailable": Unavailable}


def from_server(body: Mapping[str, Any]) -> Error:
    """Returns the exception for a Connect error."""
    details = {d.get("type", "").rpartition(".")[2]: d.get("debug", {}) for d in body.get("details", [])}
    return _BY_CODE.get(body["code"], Error)(body.get("message") or body["code"], body["code"], details)
