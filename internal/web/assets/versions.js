// @ts-check
// Stored programs and their versions: the lists, and what changes between two.

/** @typedef {{name: string, active: string, latest: string, mesh: string, summary?: any, time?: string, damage: string}} Head */
/** @typedef {{version: string, commit: string, mesh: string, summary?: any, time?: string, author: string, message: string, damage: string}} Version */
/** @typedef {{head: Head, versions: Version[]}} Stored One program, with its versions, the newest first. */

/** @type {(time?: string) => string} */
const when = (time) => (time ? new Date(time).toLocaleString() : "");

/** @type {(entry: Head | Version) => unknown[]} */
const figuresOf = ({ mesh, summary, damage }) => [
  h("code.whole", null, meshText(mesh)),
  summary && bytes(summary.peakBytes),
  damage ? badge("damaged", "no") : summary && badge(summary.fits),
];

/** Changes that leave a program for another, or for the list. Only the tab stays. @type {(name?: string) => Changes} */
const programChanges = (name) => ({ ...Object.fromEntries(PLACE_KEYS.map((key) => [key, undefined])), name, tab: name && place.tab });

/** @type {(version?: string) => string} */
const versionLink = (version) => linkTo({ version, from: undefined, to: undefined });

/**
 * findVersion returns the one that a number, "latest" or "active" names. With no active one, that means the latest.
 * @param {Stored} stored
 * @param {string} [text]
 * @returns {Version | undefined}
 */
function findVersion({ head, versions }, text = "active") {
  const followed = new Map([["latest", head.latest], ["active", Number(head.active) || head.latest]]);
  const number = Number(followed.get(text.toLowerCase()) ?? text);
  return versions.find((v) => Number(v.version) === number);
}

/** @type {(name: string, text?: string) => string} */
const notStored = (name, text = "active") =>
  /^\d+$/.test(text)
    ? `Version ${text} of "${name}" is not stored. It has been pruned, or was never pushed.`
    : `"${name}" has no version "${text}". A version is a number, "active" or "latest".`;

/**
 * fillVersionPicker lists a program's versions in a select element, with one chosen, be it stored or not.
 * @param {HTMLSelectElement} picker
 * @param {Stored} stored
 * @param {string} chosen
 */
function fillVersionPicker(picker, { head, versions }, chosen) {
  const options = [
    ["active", Number(head.active) ? `active (version ${head.active})` : "active, or else the latest"],
    ["latest", `latest (version ${head.latest})`],
    ...versions.map((v) => [v.version, `version ${v.version}`]),
  ];
  if (!options.some(([value]) => value === chosen)) options.push([chosen, `version ${chosen}`]);
  fillIfChanged(picker, options, () => options.map(([value, text]) => h("option", { value }, text)));
  if (picker.value !== chosen) picker.value = chosen;
}

/** @param {Head[]} programs */
function programTable(programs) {
  if (!programs.length) return note("Nothing is stored yet. Try ", code("distattrd push NAME MODEL --spec FILE"), ".");
  /** @type {(head: Head) => unknown[]} */
  const row = (head) => [
    h("a", { href: linkTo(programChanges(head.name)) }, head.name), head.active, head.latest, ...figuresOf(head),
    head.damage ? h("span.bad", null, head.damage) : when(head.time),
  ];
  return table(["Name", "#Active", "#Latest", "Mesh", "#Peak", "Fits", "Changed"], programs, row);
}

/** @param {Stored} stored */
function versionTable({ head, versions }) {
  /** @type {(v: Version) => unknown[]} */
  const row = (v) => [
    [h("a", { href: versionLink(v.version) }, v.version), v.version === head.active && [" ", badge("active", "yes")]],
    ...figuresOf(v), when(v.time), v.author, [v.message, v.damage && problem(v.damage)],
  ];
  return table(["Version", "Mesh", "#Peak", "Fits", "Stored", "By", "Message"], versions, row, 15);
}

/** @param {any} diff */
function diffView(diff) {
  /** @type {(change: any) => unknown[]} */
  const row = (t) => [code(t.name), t.kind, h("code.sharding", null, t.from), h("code.sharding", null, t.to), bytes(t.movedBytes)];
  return [
    h("p", null,
      `${some(diff.tensors.length, "tensor")} changed, ${count(diff.unchanged)} unchanged. `,
      `${bytes(diff.movedBytes)} move between ranks, at most ${bytes(diff.recvBytes)} to one. `,
      `A rank holds up to ${bytes(diff.changeoverBytes)} during the change.`),
    h("ul", null, diff.notes.map((/** @type {string} */ text) => h("li", null, text))),
    diff.tensors.length > 0 && table(["Tensor", "Change", "From", "To", "#Moved"], diff.tensors, row),
  ];
}

/**
 * versionsTab lists what current gives, and looks again at each round.
 * @param {() => Stored} current
 * @param {string} shown The version on the page. Unless the address says otherwise, it is compared with the one before.
 */
function versionsTab(current, shown) {
  const list = h(".history");
  const result = loader();
  const [from, to] = ["from", "to"].map((id) => h("select", { id, onchange: chosen }));

  function chosen() {
    remember({ from: from.value, to: to.value }, "push");
    update();
  }

  function update() {
    const stored = current();
    const before = stored.versions.find((v) => Number(v.version) < Number(shown))?.version ?? shown;
    const ends = [place.from ?? before, place.to ?? shown];
    fillIfChanged(list, stored, () => versionTable(stored));
    fillVersionPicker(from, stored, ends[0]);
    fillVersionPicker(to, stored, ends[1]);
    const [older, newer] = ends.map((end) => findVersion(stored, end));
    const { name } = stored.head;
    result.load({
      key: JSON.stringify([older ?? ends[0], newer ?? ends[1]]),
      what: "the comparison",
      async fetch(signal) {
        if (!older || !newer) return problem(`${notStored(name, ends[older ? 1 : 0])} Choose another.`);
        if (older === newer) return note("Choose two different versions to compare them.");
        const pair = { from: { name, version: older.version }, to: { name, version: newer.version } };
        const { diff } = await call("Diff", pair, orPlanTimeout(signal));
        return [h("h3", null, `From version ${older.version} to version ${newer.version}`), diffView(diff)];
      },
      show: (elements) => fill(result.element, elements),
    });
  }

  update();
  const pickers = h(".controls", null, h("label", null, "From", from), h("label", null, "To", to));
  return h(".panel.follows", { onround: update }, card("Versions", list), card("What changes", pickers, h(".comparison", null, result.element)));
}
