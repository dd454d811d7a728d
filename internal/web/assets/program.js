// @ts-check
// One rank's program, in which the kernel or collective that is chosen on the timeline is marked.

/** @typedef {{texts: string[], sections: string[], ops: number[], moved: string[], collectives: string[][], refused?: string}} Program */
/** @typedef {{pass: string, op: number, name: string, tensor: string}} Task A kernel has no tensor. */

// The op of what the optimiser does.
const OPTIMIZER = -1;
// The browser lays out only the blocks that are in sight.
const LINES_IN_A_BLOCK = 100;

/**
 * lineOf returns the index of the line that a task comes from, or -1.
 * @param {Program} program
 * @param {Task} task
 * @returns {number}
 */
function lineOf(program, { pass, op, name, tensor }) {
  const section = op === OPTIMIZER ? "step" : pass;
  /** @type {(matches: (line: number) => boolean) => number[]} */
  const find = (matches) => {
    const lines = program.texts.flatMap((_, line) => (matches(line) ? [line] : []));
    // A graph that spells out its backward pass has it under "forward".
    const inSection = lines.filter((line) => program.sections[line] === section);
    return inSection.length ? inSection : lines;
  };
  // A recomputed op runs again before the pass goes back through it.
  const ofOp = find((line) => program.ops[line] === op).at(name.includes(" (again)") ? 0 : -1) ?? -1;
  // No line stands for the kernels that add up the microbatches' gradients.
  if (!tensor) return op === OPTIMIZER && pass !== "optimizer" ? -1 : ofOp;

  // A collective is named as "all_gather over dp: x". It is part of a move of its tensor, or else of its op.
  const isIt = (/** @type {string} */ collective) => name.startsWith(`${collective}: `) || name.startsWith(`${collective} over `);
  const lines = find((line) => (program.moved[line] === tensor || line === ofOp) && !!program.collectives[line]?.some(isIt));
  const distance = (/** @type {number} */ line) => Math.abs(line - ofOp);
  // A collective that the graph spells out is an op like any other.
  return lines.sort((a, b) => distance(a) - distance(b))[0] ?? (op === OPTIMIZER ? -1 : ofOp);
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
 * programCard shows the program of the rank that show is given, or else that of its stand-in, which is the first of its stage.
 * chosen is told when the reader types another rank.
 * @param {{fetchProgram: (rank: number, signal: AbortSignal) => Promise<Program>}} plan
 * @param {(rank: number) => void} chosen
 * @returns {{element: HTMLElement, show: (rank: number, standIn: number) => void, point: (task?: Task) => void}}
 */
function programCard(plan, chosen) {
  const body = loader();
  const input = h("input", { id: "program-rank", type: "number", min: 0, oninput: typed });
  /** @type {Task | undefined} */
  let task;
  let markTask = () => {};

  function typed() {
    if (/^\d+$/.test(input.value)) chosen(Number(input.value));
  }

  /** @type {(rank: number, standIn: number, signal: AbortSignal) => Promise<{program: Program, remark?: string}>} */
  async function fetchEither(rank, standIn, signal) {
    try {
      return { program: await plan.fetchProgram(rank, signal) };
    } catch (e) {
      if (!(e instanceof Failure) || e.code !== "not_found" || rank === standIn) throw e;
      return { program: await plan.fetchProgram(standIn, signal), remark: `This is the program of rank ${standIn}: ${e.message}.` };
    }
  }

  /** @type {(rank: number, standIn: number) => void} */
  function show(rank, standIn) {
    if (document.activeElement !== input) input.value = rank;
    body.load({
      key: `${rank} ${standIn}`,
      what: `the program of rank ${rank}`,
      fetch: (signal) => fetchEither(rank, standIn, signal),
      show({ program, remark }) {
        if (program.refused) throw new Failure("invalid_argument", program.refused);
        const listing = listingOf(program);
        fill(body.element, remark && problem(remark), listing.element);
        markTask = () => listing.mark(task ? lineOf(program, task) : -1);
        markTask();
      },
    });
  }

  /** @param {Task} [next] */
  function point(next) {
    task = next;
    markTask();
  }

  const heading = h(".controls", null, h("h2", null, "A rank's program"), h("label", null, "Rank", input));
  return { element: h("section.card.program", null, heading, body.element), show, point };
}
