// @ts-check
// A search's candidates, as a picture of time against memory and as a table.

/**
 * @typedef {object} Candidate
 * @property {string} mesh
 * @property {string} description
 * @property {number} seconds
 * @property {number} comparedSeconds
 * @property {number} tokens
 * @property {number} tokensPerGpuSecond
 * @property {number} utilisation
 * @property {number} peakBytes
 * @property {string} rejected
 * @property {string[] | null} remarks
 * @property {string} planFile
 */
/** @typedef {{candidates: Candidate[], planned: number, interrupted: boolean, fewestDevices: number, warnings: string[] | null}} Search */

const DOT_RADIUS = 9;

/** @type {(candidate: Candidate, index: number) => string} */
const dotColour = (candidate, index) => (candidate.rejected ? "collective" : index === 0 ? "backward" : "forward");

/**
 * candidateScales returns where sizes and times lie on a chart, and the round values that its axes name.
 * @param {Candidate[]} candidates
 * @param {number} device
 * @param {{left: number, right: number, top: number, bottom: number}} frame
 */
function candidateScales(candidates, device, { left, right, top, bottom }) {
  // A device that dwarfs the plans would squeeze them all against the axis.
  const largest = Math.max(1, ...candidates.map((c) => c.peakBytes));
  const most = 1.06 * (device > 3 * largest ? largest : Math.max(device, largest));
  const unit = 1024 ** Math.floor(Math.log2(most) / 10);
  const sizeStep = unit * roundStep(((most / unit) * 70) / (right - left));
  // The best differ by a few percent, which an axis from zero would hide.
  const times = candidates.map((c) => c.comparedSeconds);
  const margin = Math.max(0.08 * (Math.max(...times) - Math.min(...times)), 0.02 * Math.max(...times), 1e-9);
  const [low, high] = [Math.max(Math.min(...times) - margin, 0), Math.max(...times) + margin];
  /** @type {(from: number, to: number, step: number) => number[]} */
  const multiples = (from, to, step) => {
    const first = Math.ceil(from / step);
    return Array.from({ length: Math.floor(to / step) - first + 1 }, (_, i) => (first + i) * step);
  };
  return {
    x: (/** @type {number} */ size) => left + (size / most) * (right - left),
    y: (/** @type {number} */ time) => bottom - ((time - low) / (high - low)) * (bottom - top),
    sizes: multiples(0, most, sizeStep),
    times: multiples(low, high, roundStep((high - low) / 6)),
  };
}

/**
 * candidateChart draws a numbered dot for each candidate, and a line at the device's size.
 * @param {Candidate[]} candidates
 * @param {number} device
 * @param {() => number} chosen
 * @param {(index: number) => void} choose
 */
function candidateChart(candidates, device, chosen, choose) {
  /** @type {number[][]} */
  let dots = [];
  /** @type {Paint} */
  const paint = (c, width, height, theme) => {
    const frame = { left: 56, right: width - 16, top: 20, bottom: height - 22 };
    const { x, y, sizes, times } = candidateScales(candidates, device, frame);
    for (const time of times) {
      c.fillStyle = theme("line");
      c.fillRect(frame.left, Math.round(y(time)), frame.right - frame.left, 1);
      write(c, duration(time), frame.left - 8, y(time), theme("muted"), "right");
    }
    for (const size of sizes) {
      c.fillStyle = theme("line");
      c.fillRect(Math.round(x(size)), frame.top, 1, frame.bottom - frame.top);
      write(c, bytes(size), x(size), height - 9, theme("muted"));
    }
    if (x(device) > frame.right) {
      write(c, `device: ${bytes(device)} →`, frame.right, 8, theme("bad"), "right");
    } else if (device > 0) {
      c.fillStyle = theme("bad");
      c.fillRect(x(device) - 1, frame.top, 2, frame.bottom - frame.top);
      write(c, `device: ${bytes(device)}`, clamp(x(device), frame.left + 50, width - 50), 8, theme("bad"));
    }
    dots = candidates.map((candidate) => [x(candidate.peakBytes), y(candidate.comparedSeconds)]);
    // Where dots overlap, the better is on top, and the chosen one over all.
    for (const i of [...dots.keys()].reverse().concat(chosen())) {
      c.beginPath();
      c.arc(dots[i][0], dots[i][1], DOT_RADIUS, 0, 2 * Math.PI);
      c.fillStyle = theme(dotColour(candidates[i], i));
      c.fill();
      c.lineWidth = i === chosen() ? 2 : 1;
      c.strokeStyle = theme(i === chosen() ? "ink" : "card");
      c.stroke();
      write(c, i + 1, dots[i][0], dots[i][1] + 0.5, RANK_INK);
    }
  };
  const chart = picture("Each candidate's time against its peak memory. The table below has the same figures.", paint);
  chart.style.height = "320px";
  chart.onclick = (/** @type {MouseEvent} */ e) => {
    const distances = dots.map(([x, y]) => Math.hypot(x - e.offsetX, y - e.offsetY));
    const nearest = Math.min(...distances);
    if (nearest < 3 * DOT_RADIUS) choose(distances.indexOf(nearest));
  };
  return chart;
}

/**
 * searchTab shows a search. The plan is its first candidate's.
 * @param {Search} search
 * @param {{summary: any, caveats: string[] | null}} plan
 */
function searchTab(search, plan) {
  const { candidates } = search;
  const fits = !candidates[0].rejected;
  const timeName = plan.summary.prediction?.tokenSeconds > 0 ? "Each token" : "Step";
  const detail = h(".candidate");
  let chosen = clamp((placeNumber("candidate") ?? 1) - 1, 0, candidates.length - 1);
  const chart = candidateChart(candidates, Number(plan.summary.memoryBytes), () => chosen, choose);
  const buttons = candidates.map((_, i) => h("button.choice", { "aria-label": `Candidate ${i + 1}` }, String(i + 1)));

  /** @param {number} index */
  function choose(index) {
    chosen = index;
    remember({ candidate: index + 1 }, "push");
    show();
  }

  /** @param {MouseEvent} e */
  function rowClicked(e) {
    const row = /** @type {HTMLTableRowElement | null} */ (/** @type {Element} */ (e.target).closest("tbody tr"));
    if (row) choose(row.sectionRowIndex);
  }

  function show() {
    const { mesh, rejected, remarks, planFile } = candidates[chosen];
    for (const [i, button] of buttons.entries()) button.setAttribute("aria-pressed", i === chosen);
    fill(detail, card([`Candidate ${chosen + 1}: `, code(meshText(mesh))],
      rejected && problem(rejected),
      (remarks ?? []).map((remark) => h("p", null, remark)),
      h("pre", null, planFile),
      chosen > 0 && note("To see it in full, save this plan file and give it to ", code("distattrd plan --html"), ".")));
    chart.redraw();
  }

  const hasTokens = candidates[0].tokensPerGpuSecond > 0;
  const isScaled = candidates.some((c) => c.comparedSeconds !== c.seconds);
  const tokenHeadings = hasTokens ? ["#Tokens a step", "#Tokens/s/GPU"].slice(isScaled ? 0 : 1) : [];
  const headings = ["", "Mesh", "#Peak", `#${timeName}`, ...tokenHeadings, "#MFU", "Layout"];
  /** @type {(entry: [number, Candidate]) => unknown[]} */
  const row = ([i, c]) => [
    buttons[i], h("code.whole", null, meshText(c.mesh)), bytes(c.peakBytes), duration(c.seconds),
    ...[count(c.tokens), threeDigits(c.tokensPerGpuSecond)].slice(2 - tokenHeadings.length), share(c.utilisation, 1),
    [c.rejected && [badge("does not fit", "no"), " "], c.description],
  ];
  show();
  return h(".beside", null,
    card("Time against peak memory",
      !fits && problem("No plan fits.", search.fewestDevices > 0 && ` One was found that fits on ${count(search.fewestDevices)} devices.`),
      search.interrupted && problem("The search was interrupted, so these are only the best so far."),
      chart,
      isScaled && note("The batches differ, so each time is drawn for as much work as candidate 1's batch."),
      legendOf({ ...(fits && { backward: "the best", forward: "fits" }), ...(candidates.some((c) => c.rejected) && { collective: "does not fit" }) }),
      h(".candidates", { onclick: rowClicked }, table(headings, [...candidates.entries()], row, candidates.length)),
      note(`The search planned ${some(search.planned, "layout")} in full. These are the best, and the usual layouts. `, (plan.caveats ?? []).join(" ")),
      (search.warnings ?? []).map((warning) => note(`Warning: ${warning}`))),
    detail);
}
