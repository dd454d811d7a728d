// @ts-check
// The served page below its header: the plan that the address names, or why there is none.

/** @typedef {{key: string, cancel: AbortController, loaded?: Promise<void>, plan?: any, tabs?: Tabs}} Opened A version that is shown, or on its way. */

/**
 * storedView returns the functions that fill main. A plan never stays there under another's address.
 * @param {HTMLElement} main
 */
function storedView(main) {
  /** @type {Opened | undefined} */
  let opened;
  /** @type {Stored} */
  let current;
  let waiting = false;

  /**
   * instead shows something that is no plan. It is left alone for as long as its data stay the same.
   * @param {unknown} data
   * @param {() => unknown} render
   */
  function instead(data, render) {
    waiting = false;
    titleParts.subject = place.name ? [place.name, place.version].filter(Boolean).join("@") : "Programs";
    titleParts.detail = "";
    showTitle();
    fillIfChanged(main, [linkTo({}), data], render);
  }

  function close() {
    opened?.cancel.abort();
    opened = undefined;
  }

  /** wait takes away what is on the page, until the server says what belongs there. */
  function wait() {
    close();
    instead("waiting", () => note("Loading…"));
    waiting = true;
  }

  /**
   * @param {Failure} failure
   * @param {unknown} wayOn
   */
  function showFailure(failure, wayOn) {
    const what = place.name ? `"${place.name}"` : "The programs";
    instead(["failure", failure.message], () => card("This cannot be shown", problem(`${what} cannot be shown: ${failure.message}.`), wayOn));
  }

  /** giveUpWaiting shows a failure, unless the page has what its address names. @param {Failure} failure */
  function giveUpWaiting(failure) {
    if (waiting) showFailure(failure, note("The page keeps trying."));
  }

  /** @param {Failure} failure */
  function refuse(failure) {
    close();
    showFailure(failure, place.name && h("a", { href: linkTo(programChanges()) }, "All programs"));
  }

  /** redraw shows the open plan as the address now has it, and reports whether there is one. */
  function redraw() {
    if (!opened?.tabs) return false;
    waiting = false;
    showPlan(main, opened.plan, opened.tabs);
    return true;
  }

  /**
   * @param {Opened} mine
   * @param {string} name
   * @param {string} version
   */
  async function load(mine, name, version) {
    try {
      mine.plan = await fetchPlan(name, version, mine.cancel.signal);
    } catch (e) {
      if (opened !== mine) return;
      const failure = /** @type {Failure} */ (e);
      // Any other failure would cost the server as much again in each round.
      const isRetried = ["unavailable", "unauthenticated"].includes(failure.code);
      if (isRetried) close();
      showFailure(failure, isRetried ? note("The page keeps trying.") : h("button", { onclick: wait }, "Try again"));
      return;
    }
    if (opened !== mine) return;
    mine.tabs = planTabs(mine.plan, { Versions: () => versionsTab(() => current, version), Agents: () => agentsTab(name, version) });
    titleParts.subject = `${name}@${version}`;
    redraw();
  }

  /** @param {Stored} stored */
  function missingView(stored) {
    return card("No such version", problem(notStored(stored.head.name, place.version)),
      h("p", null, "Open ", h("a", { href: versionLink("active") }, "the active version"), ", ",
        h("a", { href: versionLink("latest") }, "the latest"), ", or one of these."),
      versionTable(stored));
  }

  /**
   * show takes what a round has found, and resolves once the page agrees with it.
   * @param {Head[]} programs
   * @param {Stored | undefined} stored
   * @returns {Promise<void>}
   */
  async function show(programs, stored) {
    const version = stored && findVersion(stored, place.version);
    if (!stored || !version) {
      close();
      const unknown = place.name && problem(`There is no program "${place.name}".`);
      instead(stored ?? programs, () => (stored ? missingView(stored) : card("Programs", unknown, programTable(programs))));
      return;
    }
    current = stored;
    // A program that is deleted and pushed again has the same numbers, and other commits.
    const key = [stored.head.name, version.version, version.commit].join();
    if (opened?.key !== key) {
      close();
      opened = { key, cancel: new AbortController() };
      opened.loaded = load(opened, stored.head.name, version.version);
    }
    for (const part of main.querySelectorAll(".follows")) part.dispatchEvent(new Event("round"));
    await opened.loaded;
  }

  return { wait, giveUpWaiting, refuse, redraw, show };
}
