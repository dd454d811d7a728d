// @ts-check
// The served page. It asks the server what is stored, round after round, and shows what the address names.
// A watch would tell it neither of a prune nor that the server has stopped answering.

// In milliseconds: the least pause between two rounds, and how long one may go unanswered before the page says so.
const ROUND_PAUSE = 1000;
const PATIENCE = 3000;

/** @type {(ms: number) => Promise<void>} */
const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/**
 * askForToken shows a form, and resolves once that has stored a token.
 * @param {HTMLElement} main
 * @returns {Promise<void>}
 */
function askForToken(main) {
  const refused = sessionStorage.getItem("token");
  const input = h("input", { id: "token", type: "password", required: true, pattern: "[ -~]+", autocomplete: "off" });
  sessionStorage.removeItem("token");
  return new Promise((resolve) => {
    /** @param {Event} e */
    function onsubmit(e) {
      e.preventDefault();
      sessionStorage.setItem("token", input.value.trim());
      resolve();
    }
    fill(main, card("This server needs a token",
      refused && problem("The server does not know that token."),
      h("form.controls", { onsubmit }, h("label", null, "Token", input), h("button", null, "Open")),
      note("The read role is enough. The token is kept until this tab closes.")));
    input.focus();
  });
}

/** @param {Failure} [failure] What went wrong, unless the server is in touch. */
function statusView(failure) {
  if (!failure) return badge("live", "yes");
  const isToday = lastHeard?.toDateString() === new Date().toDateString();
  const since = lastHeard ? ` since ${isToday ? lastHeard.toLocaleTimeString() : lastHeard.toLocaleString()}` : "";
  return [badge(`out of touch${since}`, "no"), h("span.note", null, ` ${failure.message}`)];
}

/**
 * @param {HTMLElement} main
 * @param {HTMLElement} bar
 */
function serveViewer(main, bar) {
  const view = storedView(main);
  const status = h("span", { role: "status" });
  const programPicker = h("select", { id: "program", "aria-label": "Program", onchange: () => go(linkTo(programChanges(programPicker.value))) });
  const versionPicker = h("select", { id: "version", "aria-label": "Version", onchange: () => go(versionLink(versionPicker.value)) });
  const go = (/** @type {string} */ link) => location.assign(link);
  /** @type {Head[]} */
  let programs = [];
  /** @type {Stored | undefined} */
  let stored;
  // turn counts the rounds, so that a slow one gives way to a later one.
  let turn = 0;
  let signingIn = false;

  function showPickers() {
    const names = [...new Set([...programs.map((head) => head.name), place.name ?? ""])].filter(Boolean);
    fillIfChanged(programPicker, names, () => [h("option", { value: "" }, "all programs"), names.map((name) => h("option", { value: name }, name))]);
    if (programPicker.value !== (place.name ?? "")) programPicker.value = place.name ?? "";
    programPicker.hidden = signingIn;
    versionPicker.hidden = signingIn || !stored || stored.head.name !== place.name;
    if (stored) fillVersionPicker(versionPicker, stored, place.version ?? "active");
  }

  /** @param {Failure} [failure] */
  function showStatus(failure) {
    fillIfChanged(status, [failure?.message], () => statusView(failure));
  }

  /** @param {Failure} failure */
  async function failed(failure) {
    if (failure.code === "unauthenticated") {
      signingIn = true;
      view.wait();
      showPickers();
      fill(status);
      await askForToken(main);
      signingIn = false;
      view.wait();
      round();
    } else if (["not_found", "invalid_argument", "data_loss", "permission_denied"].includes(failure.code)) {
      showStatus();
      view.refuse(failure);
      showPickers();
    } else {
      showStatus(failure);
      view.giveUpWaiting(failure);
    }
  }

  async function round() {
    const mine = ++turn;
    const { name } = place;
    const started = Date.now();
    const isSilent = () => Date.now() - Math.max(started, Number(lastHeard ?? 0)) > PATIENCE;
    const watchdog = setInterval(() => mine === turn && isSilent() && failed(noAnswer()), 250);
    try {
      const heads = await listAll("ListPrograms", {}, "programs", (last) => ({ after: last.name }));
      const head = heads.find((candidate) => candidate.name === name);
      if (mine !== turn) return;
      programs = heads;
      const versions = head && (await listAll("ListVersions", { name }, "versions", (last) => ({ before: last.version })));
      if (mine !== turn) return;
      stored = head && { head, versions };
      showStatus();
      // The pickers name a new version only once it has replaced the old one on the page.
      view.show(programs, stored).then(showPickers);
    } catch (e) {
      if (!(e instanceof Failure)) throw e;
      if (mine === turn) failed(e);
    } finally {
      clearInterval(watchdog);
    }
  }

  addEventListener("hashchange", () => {
    const before = place;
    readAddress();
    if (signingIn) return;
    if (place.name === before.name && place.version === before.version && view.redraw()) return;
    view.wait();
    showPickers();
    round();
  });

  fill(bar, programPicker, versionPicker, status);
  view.wait();
  showPickers();
  (async () => {
    for (;;) {
      const started = Date.now();
      if (!signingIn && (!document.hidden || turn === 0)) await round();
      // A long list is asked for less often, so that open pages do not keep the server busy.
      const took = Date.now() - started;
      await sleep(clamp(5 * took, ROUND_PAUSE, PATIENCE));
    }
  })();
}
