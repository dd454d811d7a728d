// @ts-check
// One rank's program, in which the kernel or collective that is chosen on the timeline is marked.

/** @typedef {{texts: string[], sections: string[], ops: number[], moved: string[], refused?: string}} Program By column. */
/** @typedef {{pass: string, op: number, tensor: string, again: boolean}} Task A kernel has no tensor. */

// The browser lays out only the blocks that are in sight.
const LINES_IN_A_BLOCK = 100;

/**
 * lineOf returns the index of the line that a task comes from, or -1.
 * @param {Program} program
 * @param {Task} task
 * @returns {number}
 */
function lineOf(program, { pass, op, tensor, again }) {
  const section = op < 0 ? "step" : pass;
  /** @type {(matches: (line: number) => boolean) => number[]} */
  const find = (matches) => {
    const lines = program.texts.flatMap((_, line) => (matches(line) ? [line] : []));
    // A graph that spells out its backward pass has it under "forward".
    const inSection = lines.filter((line) => program.sections[line] === section);
    return inSection.length ? inSection : lines;
  };
  // A recomputed op runs again before the pass goes back through it.
  const ofOp = op < 0 ? program.sections.indexOf(section) : (find((line) => program.ops[line] === op).at(again ? 0 : -1) ?? -1);
  if (!tensor) return ofOp;
  // A tensor's further values are named as "x~2", and their gradients as "x~2.grad".
  const moves = find((line) => {
    const value = program.moved[line];
    return value.startsWith(tensor) && /^(~\d+)?(\.grad)?$/.test(value.slice(tensor.length));
  });
  const distance = (/** @type {number} */ line) => Math.abs(line - ofOp);
  return moves.sort((a, b) => distance(a) - distance(b))[0] ?? ofOp;
}

/**
 * listingOf returns an element with a program's lines, and a function that marks one and scrolls to it.
 * @param {Program} program
 * @returns {{element: HTMLElement, mark: (line: number) => void}}
 */
function listingOf(program) {
  const lines = program.texts.map((text) => {
    const indent = text.length - text.trimStart().length;
    return h(indent ? "div" : ".heading", { style: { marginLeft: `${indent}ch` } }, text.trimStart());
  });
  const blocks = [];
  for (let first = 0; first < lines.length; first += LINES_IN_A_BLOCK) {
    blocks.push(h(".lines", null, lines.slice(first, first + LINES_IN_A_BLOCK)));
  }
  const element = h(".listing", { tabindex: 0, role: "region", "aria-label": "The rank's program" }, blocks);
  /** @param {number} line */
  function mark(line) {
    element.querySelector(".marked")?.classList.remove("marked");
    if (line < 0) return;
    lines[line].classList.add("marked");
    // scrollIntoView would move the page too.
    element.scrollTop += lines[line].getBoundingClientRect().top - element.getBoundingClientRect().top - element.clientHeight / 3;
  }
  return { element, mark };
}

/**
 * programCard shows the program of the rank that show is given. chosen is told when the reader types another.
 * @param {{fetchProgram: (rank: number) => Promise<Program>}} plan
 * @param {(rank: number) => void} chosen
 * @returns {{element: HTMLElement, show: (rank: number) => void, point: (task?: Task) => void}}
 */
function programCard(plan, chosen) {
  const body = h("div");
  const input = h("input", { id: "program-rank", type: "number", min: 0, oninput: typed });
  /** @type {number | undefined} */
  let wanted;
  /** @type {Task | undefined} */
  let task;
  let markTask = () => {};

  function typed() {
    if (/^\d+$/.test(input.value)) chosen(Number(input.value));
  }

  /** @param {number} rank */
  async function show(rank) {
    if (rank === wanted) return;
    wanted = rank;
    markTask = () => {};
    if (document.activeElement !== input) input.value = rank;
    fill(body, note(`Working out the program of rank ${rank}…`));
    try {
      const program = await plan.fetchProgram(rank);
      if (rank !== wanted) return;
      if (program.refused) throw new Error(program.refused);
      const listing = listingOf(program);
      fill(body, listing.element);
      markTask = () => listing.mark(task ? lineOf(program, task) : -1);
      markTask();
    } catch (e) {
      if (rank !== wanted) return;
      wanted = undefined;
      fill(body, problem(`The program of rank ${rank} cannot be shown: ${/** @type {Error} */ (e).message}.`));
    }
  }

  /** @param {Task} [next] */
  function point(next) {
    task = next;
    markTask();
  }

  const heading = h(".controls", null, h("h2", null, "A rank's program"), h("label", null, "Rank", input));
  return { element: h("section.card.program", null, heading, body), show, point };
}
