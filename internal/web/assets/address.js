// @ts-check
// The address holds what is on the page, so that reloading, going back and sharing it all show the same.

const PLACE_KEYS = ["name", "version", "tab", "tensor", "rank", "q", "role", "stage", "pass", "candidate", "from", "to"];

/** @typedef {Record<string, string | number | undefined>} Changes A key that is undefined or "" is dropped. */
/** @typedef {"push" | "replace"} Entry Whether Back undoes a change. It should not undo each key that was typed. */

/** @type {Record<string, string | undefined>} */
let place = {};
let addressTimer = 0;

/** readAddress sets place from the address, after something other than remember has changed that. */
function readAddress() {
  clearTimeout(addressTimer);
  const given = new URLSearchParams(location.hash.slice(1));
  place = Object.fromEntries(PLACE_KEYS.map((key) => [key, given.get(key) || undefined]));
}

/**
 * linkTo returns the address of this place with some changes.
 * @param {Changes} changes
 * @returns {string}
 */
function linkTo(changes) {
  const all = { ...place, ...changes };
  const pairs = PLACE_KEYS.map((key) => [key, String(all[key] ?? "")]);
  return `#${new URLSearchParams(pairs.filter(([, value]) => value))}`;
}

/**
 * remember puts into the address what the page has just shown.
 * @param {Changes} changes
 * @param {Entry} entry
 */
function remember(changes, entry) {
  const before = linkTo({});
  for (const [key, value] of Object.entries(changes)) place[key] = String(value ?? "") || undefined;
  if (linkTo({}) !== before) writeAddress(entry);
}

/** @param {Entry} entry */
function writeAddress(entry) {
  const wanted = linkTo({});
  clearTimeout(addressTimer);
  try {
    history[`${entry}State`](null, "", wanted);
  } catch {
    // Safari throws at a burst of changes, as from a key that is held down. Chromium ignores them.
  }
  if ((location.hash || "#") !== wanted) addressTimer = setTimeout(writeAddress, 500, entry);
}

/**
 * placeNumber returns a key's value if that is a whole number.
 * @param {string} key
 * @returns {number | undefined}
 */
function placeNumber(key) {
  return /^\d+$/.test(place[key] ?? "") ? Number(place[key]) : undefined;
}

/** The parts of the browser tab's title, the most telling first. */
const titleParts = { subject: "", detail: "" };

function showTitle() {
  document.title = [titleParts.subject, titleParts.detail, "distattrd"].filter(Boolean).join(" · ");
}

/**
 * hasRank reports whether a list such as "0-3,8" has a rank.
 * @param {string} ranks
 * @param {number | undefined} rank
 * @returns {boolean}
 */
function hasRank(ranks, rank) {
  if (rank === undefined) return false;
  return ranks.split(",").some((run) => {
    const [first, last = first] = run.split("-").map(Number);
    return first <= rank && rank <= last;
  });
}

/**
 * chosenStage returns the index of the chosen rank's stage, or else of the chosen stage, if there is one.
 * @param {{ranks: string}[]} stages
 * @returns {number | undefined}
 */
function chosenStage(stages) {
  const ofRank = stages.findIndex((stage) => hasRank(stage.ranks, placeNumber("rank")));
  const index = ofRank >= 0 ? ofRank : placeNumber("stage");
  return index !== undefined && index < stages.length ? index : undefined;
}

/**
 * stageChanges returns those that choose a stage. The chosen rank stays only if it is one of that stage's.
 * @param {{ranks: string}[]} stages
 * @param {number} stage
 * @returns {Changes}
 */
function stageChanges(stages, stage) {
  return { stage, rank: hasRank(stages[stage].ranks, placeNumber("rank")) ? place.rank : undefined };
}
