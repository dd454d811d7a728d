// The served page: programs, versions and agents, kept up to date.

const SERVICE = "distattr.v1.ProgramService/";
const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
const when = (time) => (time ? new Date(time).toLocaleString() : "");

// Paths are relative, so that the page works below a proxy's prefix.
async function request(path, init = {}) {
  const token = sessionStorage.getItem("token");
  const res = await fetch(path, { ...init, headers: { ...init.headers, ...(token && { Authorization: `Bearer ${token}` }) } });
  if (res.ok) return res;
  const { code, message } = await res.json().catch(() => ({}));
  throw Object.assign(new Error(message ?? `the server answered ${res.status}`), { code });
}

async function call(method, message) {
  return (await request(SERVICE + method, { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(message) })).json();
}

// watch calls changed once it is listening, and whenever the server sends anything, until the stream ends.
async function watch(signal, changed) {
  const emptyMessage = new Uint8Array([0, 0, 0, 0, 2, ...new TextEncoder().encode("{}")]);
  const res = await request(SERVICE + "Watch", { method: "POST", headers: { "Content-Type": "application/connect+json" }, body: emptyMessage, signal });
  const reader = res.body.getReader();
  do await changed();
  while (!(await reader.read()).done);
}

function diffView({ diff }) {
  return [
    h("p", null, `${some(diff.tensors.length, "tensor")} changed, ${count(diff.unchanged)} unchanged. ${bytes(diff.movedBytes)} move between ranks, at most ${bytes(diff.recvBytes)} to one. `,
      `A rank holds up to ${bytes(diff.changeoverBytes)} during the change.`),
    h("ul", null, diff.notes.map((text) => h("li", null, text))),
    diff.tensors.length > 0 && table(["Tensor", "Change", "From", "To", "#Moved"], diff.tensors,
      (t) => [code(t.name), t.kind, h("code.sharding", null, t.from), h("code.sharding", null, t.to), bytes(t.movedBytes)]),
  ];
}

function agentsView(status) {
  const state = (a) => (a.live ? a.report?.state || "claimed" : "gone");
  return [
    h("p.ready", null, `${count(status.ready)} of ${count(status.ranks)} ranks are ready at version ${status.version}.`, status.missing && ` Missing: ${status.missing}.`),
    h("span.bar", null, h("span", { "data-part": "graph region", style: { width: percent(status.ready, status.ranks) } })),
    status.agents.length > 0 && table(["Agent", "Host", "Ranks", "State", "#Version", "#Held", "Weights", "Detail", "Changed"], status.agents, (a) => [
      code(a.id), a.host, idsText(a.ranks), badge(state(a), { ready: "yes", failed: "no", gone: "no" }[state(a)] ?? "unknown"), a.report?.version ?? "",
      bytes((a.report?.ranks ?? []).reduce((n, r) => n + Number(r.bytes), 0)), a.report?.weights?.id ?? "",
      a.report?.detail ?? "", when(a.time)]),
  ];
}

function serveViewer(main, bar, state) {
  const link = (name, version) => "#" + new URLSearchParams(version ? { name, version } : { name });
  const status = h("span", { role: "status" });
  const programPicker = h("select", { id: "program", "aria-label": "Program", onchange: (e) => (location.hash = e.target.value && link(e.target.value)) });
  const versionPicker = h("select", { id: "version", "aria-label": "Version", onchange: (e) => (location.hash = link(shown.name, e.target.value)) });
  const history = h("div");
  // shown is the plan on the page, and turn counts refreshes so that a slow one gives way.
  let shown = {}, versions = [], head, turn = 0, watching, signedIn = () => {};
  fill(bar, programPicker, versionPicker, status);

  function versionsTab() {
    const { name, version } = shown, result = h("div");
    const pick = (label, chosen) => h("label", null, label, h("select", { onchange: compare }, versions.map((v) => h("option", { selected: v.version === chosen }, v.version))));
    const from = pick("From", versions.find((v) => Number(v.version) < version)?.version ?? version), to = pick("To", version);
    let latest;
    async function compare() {
      const asked = (latest = call("Diff", { from: { name, version: from.control.value }, to: { name, version: to.control.value } }));
      const view = await asked.then(diffView, (e) => h("p.bad", null, e.message));
      if (asked === latest) fill(result, view);
    }
    compare();
    return [card("Versions", history), card("What changes", h(".controls", null, from, to), result)];
  }

  // Agents' reports are not among a watch's events, so they are asked for while in sight.
  function agentsTab() {
    const body = h("div"), { name, version } = shown;
    (async (last) => {
      do {
        const answer = await call("GetStatus", { name, version }).catch((e) => ({ error: e.message })), text = JSON.stringify(answer);
        if (text !== last) fill(body, answer.error ? h("p.bad", null, answer.error) : agentsView(answer));
        last = text;
        await sleep(1000);
      } while (body.isConnected);
    })();
    return card("Agents", body);
  }

  const figuresOf = ({ mesh, summary: s }) => [code(mesh), s ? bytes(s.peakBytes) : "", s ? badge(s.fits) : ""];

  async function listAll(method, message, field, next) {
    for (let all = [], page = {}; ; page = next(all.at(-1))) {
      const answer = await call(method, { ...message, ...page });
      all = all.concat(answer[field]);
      if (!answer.more) return all;
    }
  }

  async function refresh() {
    const mine = ++turn, place = new URLSearchParams(location.hash.slice(1)), name = place.get("name"), pinned = place.get("version");
    const programs = await listAll("ListPrograms", {}, "programs", (last) => ({ after: last.name }));
    if (mine !== turn) return;
    fill(programPicker, h("option", { value: "" }, "all programs"), programs.map((p) => h("option", { selected: p.name === name }, p.name)));
    const now = programs.find((p) => p.name === name);
    versionPicker.hidden = !now;
    if (!now) {
      shown = {};
      fill(main, card("Programs", name && h("p.bad", null, `There is no program "${name}".`), programs.length
        ? table(["Name", "#Active", "#Latest", "Mesh", "#Peak", "Fits", "Changed"], programs,
          (p) => [h("a", { href: link(p.name) }, p.name), p.active, p.latest, ...figuresOf(p), p.damage ? h("span.bad", null, p.damage) : when(p.time)])
        : note("Nothing is stored yet. Try ", code("distattrd push NAME MODEL --spec FILE"), ".")));
      return;
    }
    if (now.name !== head?.name || now.revision !== head.revision) {
      const listed = await listAll("ListVersions", { name }, "versions", (last) => ({ before: last.version }));
      if (mine !== turn) return;
      [head, versions] = [now, listed];
      fill(history, table(["Version", "Mesh", "#Peak", "Fits", "Stored", "By", "Message"], versions, (v) => [
        [h("a", { href: link(name, v.version) }, v.version), v.version === now.active && [" ", badge("active", "yes")]], ...figuresOf(v), when(v.time), v.author, v.message], 15));
    }
    const followed = now.active > 0 ? now.active : now.latest, version = pinned ?? followed;
    fill(versionPicker, h("option", { value: "" }, `${now.active > 0 ? "active" : "latest"} (version ${followed})`),
      versions.map((v) => h("option", { value: v.version, selected: v.version === pinned }, `version ${v.version}`)));
    if (shown.name === name && shown.version === version) return;
    const fetchPart = async (part) => decodePlan((await request("viewer/plan?" + new URLSearchParams({ name, version, ...part }))).body);
    const plan = { ...(await fetchPart()), fetchTimeline: () => fetchPart({ part: "timeline" }) };
    if (mine !== turn) return;
    const focused = document.activeElement.id;
    shown = { name, version };
    fill(main, planView(plan, state, { Versions: versionsTab, Agents: agentsTab }));
    document.getElementById(focused)?.focus();
  }

  function askForToken() {
    const refused = sessionStorage.getItem("token"), input = h("input", { id: "token", type: "password", required: true, pattern: "[ -~]+", autocomplete: "off" });
    sessionStorage.removeItem("token");
    shown = {};
    programPicker.hidden = versionPicker.hidden = true;
    const onsubmit = (e) => {
      e.preventDefault();
      sessionStorage.setItem("token", input.value.trim());
      programPicker.hidden = false;
      signedIn();
    };
    fill(main, card("This server needs a token", refused && h("p.bad", null, "The server does not know that token."),
      h("form.controls", { onsubmit }, h("label", null, "Token", input), h("button", null, "Open")), note("The read role is enough. The token is kept until this tab closes.")));
    input.focus();
    return new Promise((resolve) => (signedIn = resolve));
  }

  // A failure of the request itself leaves the page as it is; the watch then starts again.
  async function update() {
    try {
      await refresh();
    } catch (e) {
      if (!["not_found", "invalid_argument", "data_loss"].includes(e.code)) throw e;
      shown = {};
      fill(main, card("This cannot be shown", h("p.bad", null, e.message)));
    }
    fill(status, badge("live", "yes"));
  }

  onhashchange = () => update().catch(() => watching.abort());
  // A browser allows a server few connections, so a hidden tab gives its own up.
  document.onvisibilitychange = () => document.hidden && watching.abort();
  (async () => {
    for (;;) {
      watching = new AbortController();
      const failure = await update().then(() => watch(watching.signal, update)).catch((e) => e);
      watching.abort();
      if (failure?.code === "unauthenticated") {
        fill(status);
        await askForToken();
        continue;
      }
      fill(status, badge("reconnecting", "no"), failure?.code && h("span.note", null, ` ${failure.message}`));
      do await sleep(1000);
      while (document.hidden);
    }
  })();
}
