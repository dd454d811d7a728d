// @ts-check
// A part of the page that is worked out when it is wanted.

/**
 * @typedef {object} Load
 * @property {string} key Equal for loads that give the same.
 * @property {string} what Such as "the timeline".
 * @property {(signal: AbortSignal) => Promise<any>} fetch
 * @property {(answer: any) => void} show Fills the element.
 */

/**
 * loader returns an element that has the result of the last load, or else a note that it is on its way, or why it failed.
 * An earlier load is cancelled. One that the server did not answer is tried again in the served page's next round.
 * @returns {{element: HTMLElement, load: (load: Load) => void}}
 */
function loader() {
  const element = h(".loaded.follows", { onround: () => unanswered && start(unanswered) });
  let key = "";
  let cancel = new AbortController();
  /** @type {Load | undefined} */
  let unanswered;

  /** @param {Load} load */
  async function start(load) {
    cancel.abort();
    cancel = new AbortController();
    const { signal } = cancel;
    unanswered = undefined;
    try {
      const answer = await load.fetch(signal);
      if (!signal.aborted && element.isConnected) load.show(answer);
    } catch (e) {
      if (!(e instanceof Failure)) throw e;
      if (signal.aborted) return;
      if (e.code === "unavailable") unanswered = load;
      fillIfChanged(element, e.message, () => problem(`Cannot show ${load.what}: ${e.message}.`));
    }
  }

  /** @param {Load} next */
  function load(next) {
    if (next.key === key) return;
    key = next.key;
    fill(element, note(`Working out ${next.what}…`));
    start(next);
  }

  return { element, load };
}
