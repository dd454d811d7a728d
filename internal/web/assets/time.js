// The predicted step: its figures, each stage's passes, and the kernels and collectives of one pass.

const swatch = (kind) => h("i", { style: { background: `var(--${kind})` } });
const legendOf = (names) => h("p.legend", null, Object.entries(names).map(([kind, name]) => h("span", null, swatch(kind), name)));
const EVENT_KINDS = { product: "matrix products", attention: "attention", memory: "other kernels", collective: "collectives" };
const LANES = ["GPU", "weights", "gradients", "sends"];

// timeParts lists the three parts of a step, each with its own: a colour, a name and seconds.
function timeParts({ prediction: p, stepSeconds }) {
  const real = (parts) => parts.filter(([, , n]) => n > 1e-9 * stepSeconds);
  return [
    ["Compute", p.computeSeconds, real([["product", "matrix products", p.productSeconds], ["attention", "attention", p.attentionSeconds],
      ["memory", "the rest", p.computeSeconds - p.productSeconds - p.attentionSeconds]])],
    ["Exposed communication", p.communicationSeconds, real([["collective", "what compute does not hide", p.communicationSeconds]])],
    ["Idle", p.idleSeconds, real([["host", "waiting for the host", p.hostSeconds], ["bubble", "pipeline bubble", p.idleSeconds - p.hostSeconds]])],
  ];
}

function timeBar(summary) {
  return h("span.bar", null, timeParts(summary).flatMap(([, , parts]) => parts).map(([kind, name, n]) =>
    h("span", { title: `${name}: ${duration(n)}`, style: { width: percent(n, summary.stepSeconds), background: `var(--${kind})` } })));
}

function predictionCard({ summary: s, caveats }) {
  const p = s.prediction, fact = (value, text) => h("span", null, h("strong", null, value), ` ${text}`);
  const part = ([name, n, parts]) => h("div", null, h("h3", null, `${name}: ${duration(n)}, ${share(n, s.stepSeconds)}`),
    parts.map(([kind, text, m]) => h(".legend", null, h("span", null, swatch(kind), `${text} ${duration(m)}`))));
  return card("Where the time goes",
    h("p.facts.rates", null,
      p.tokenSeconds > 0 ? fact(duration(p.tokenSeconds), "for each token of a sequence") : fact(duration(s.stepSeconds), "a step"),
      p.tokens > 0 && fact(threeDigits(p.tokensPerGpuSecond), "tokens a second for each GPU"),
      fact(share(p.utilisation, 1), "model FLOPs utilisation"),
      p.largestBatch != null && fact(count(p.largestBatch), "is the largest batch that fits")),
    timeBar(s), h(".parts", null, timeParts(s).map(part)), note(caveats.join(" ")));
}

// passCard tells point of the kernel or collective that is chosen.
function passCard(step, pass, title, point) {
  const starts = runningSum(pass.starts).map((t) => t * pass.tick), all = starts.map((_, e) => e);
  const length = (e) => pass.ticks[e] * pass.tick, name = (e) => step.names[pass.names[e]];
  const split = h("p", null, `${duration(pass.seconds)}: compute ${duration(pass.compute)}, exposed communication ${duration(pass.communication)}, waiting for the host ${duration(pass.host)}.`);
  const leftOut = pass.leftOut > 0 && note(`The last ${count(pass.leftOut)} kernels and collectives are left out, to keep the page small.`);
  point();
  if (!all.length) return card(title, split, leftOut || note("It starts nothing, and waits for the work of earlier passes."));

  const rows = LANES.map((label, lane) => {
    const events = all.filter((e) => pass.lanes[e] === lane);
    return { label, events, starts: events.map((e) => starts[e]), seconds: (i) => length(events[i]), kind: (i) => pass.kinds[events[i]],
      text: (i) => name(events[i]), title: (i) => `${name(events[i])}: ${duration(length(events[i]))}` };
  }).filter((row) => row.events.length);
  const picked = h("p.event", { "aria-live": "polite" });
  function chosen(r, i) {
    const e = rows[r].events[i];
    fill(picked, code(name(e)), ` takes ${duration(length(e))}, from ${instant(starts[e])}`);
    point({ pass: pass.kind, op: pass.ops[e], name: name(e), tensor: pass.tensors[e] });
  }
  const chart = trackChart({ label: "The kernels and collectives of the pass over time", rows, span: pass.span, margin: 70, chosen });
  chart.choose(0, 0);

  const groups = new Map();
  for (const e of all) {
    const key = `${step.rows[pass.names[e]]} ${pass.kinds[e]} ${pass.lanes[e]}`;
    if (!groups.has(key)) groups.set(key, { first: e, count: 0, seconds: 0 });
    groups.get(key).count++;
    groups.get(key).seconds += length(e);
  }
  const row = (g) => [[swatch(pass.kinds[g.first]), code(name(g.first)), g.count > 1 && h("span.note", null, ` and ${count(g.count - 1)} like it`)],
    LANES[pass.lanes[g.first]], duration(g.seconds), share(g.seconds, pass.seconds)];
  return card(title, split, chart.elements, legendOf(EVENT_KINDS), picked, leftOut,
    table(["Kernel or collective", "Lane", "#Time", "#Of the pass"], [...groups.values()].sort((a, b) => b.seconds - a.seconds), row, 15));
}

function stageRow(stage, index) {
  const starts = runningSum(stage.starts).map((t) => t * stage.tick), microbatches = runningSum(stage.microbatches);
  const pass = (i) => stage.passes[stage.runs[i]], chunked = stage.passes.some((p) => p.chunk > 0), middle = starts.length / 2;
  const title = (i) => `Stage ${index}, ${pass(i).kind} pass` + (microbatches[i] < 0 ? "" : ` of microbatch ${microbatches[i]}` + (chunked ? `, chunk ${pass(i).chunk}` : ""));
  return {
    label: `stage ${index}`, starts, pass, title, seconds: (i) => pass(i).seconds,
    kind: (i) => pass(i).kind + (pass(i).chunk % 2 ? "-odd" : ""), text: (i) => (microbatches[i] < 0 ? pass(i).kind : String(microbatches[i])),
    missing: stage.leftOut > 0 && [starts[middle - 1] + pass(middle - 1).seconds, starts[middle]],
  };
}

function showChosenRank(program, stage) {
  const first = parseInt(stage?.ranks ?? "0", 10);
  program.show(placeNumber("rank") ?? first, first);
}

// stepView draws the stages. Below them, the chosen pass stands beside the program of one of its stage's ranks.
function stepView(plan, step) {
  const rows = step.stages.map(stageRow), detail = h(".pass"), picked = h("p.run", { "aria-live": "polite" });
  const program = programCard(plan, rankTyped), busy = rows.findIndex((row) => row.starts.length);
  const showProgram = (s) => showChosenRank(program, step.stages[s]);
  function rankTyped(rank) {
    remember({ rank, pass: undefined }, "replace");
    followAddress();
  }
  function chosen(s, i, byReader) {
    const stage = step.stages[s], waits = share(Math.max(step.seconds - stage.busy, 0), step.seconds);
    if (byReader) remember({ ...stageChanges(step.stages, s), pass: i }, "replace");
    fill(picked, `${rows[s].title(i)}, from ${instant(rows[s].starts[i])}. The stage has ranks ${ranksText(stage.ranks)}, and waits for others for ${waits} of the step.`);
    showProgram(s);
    fill(detail, passCard(step, rows[s].pass(i), rows[s].title(i), program.point));
  }
  const chart = trackChart({ label: "Each stage's passes over the step", rows, span: step.seconds, margin: 70, chosen });
  function followAddress() {
    const s = chosenStage(step.stages) ?? Math.max(busy, 0), passes = rows[s].starts.length;
    if (passes) return chart.choose(s, placeNumber("pass") < passes ? placeNumber("pass") : 0);
    showProgram(s);
    program.point();
    fill(picked);
    fill(detail, card(`Stage ${s}`, note("This stage has no work.")));
  }
  followAddress();
  const leftOut = step.stages.reduce((n, stage) => n + stage.leftOut, 0), chunked = step.stages[0].passes.some((p) => p.chunk > 0);
  const kinds = ["forward", "backward", "reduce", "optimizer"].filter((kind) => step.stages.some((stage) => stage.passes.some((p) => p.kind === kind && p.seconds > 0)));
  return [
    card("Each stage over the step", busy < 0 ? note("No stage has any work.") : [chart.elements,
      legendOf({ ...Object.fromEntries(kinds.map((kind) => [kind, kind])), ...(leftOut > 0 && { missing: `${count(leftOut)} passes left out, to keep the page small` }) }),
      picked, note("Numbers are microbatches, and gaps are the pipeline's bubbles. ", chunked && "Odd chunks are paler. ", "Choose a pass by clicking or with the arrow keys. ", (step.notes ?? []).join(" "))]),
    h(".beside.even", null, detail, program.element),
  ];
}

// programAlone is for a plan that has no timeline.
function programAlone(plan) {
  const { stages } = plan.summary, followAddress = () => showChosenRank(program, stages[chosenStage(stages) ?? 0]);
  const program = programCard(plan, (rank) => {
    remember({ rank }, "replace");
    followAddress();
  });
  followAddress();
  return program.element;
}

// timelineOf fetches a plan's timeline once, unless that fails.
function timelineOf(plan) {
  plan.step ??= plan.fetchTimeline().catch((e) => {
    plan.step = null;
    throw e;
  });
  return plan.step;
}

function timeTab(plan) {
  if (!plan.completed) return card("Time", notWorkedOut(plan, "its time, or of what each rank runs"));
  if (!plan.summary.prediction) {
    const advice = note("No time is predicted. That needs a model's graph, and a line in the plan file such as ", code("cluster: {gpu: H100}"), ".");
    return [card("Time", advice), programAlone(plan)];
  }
  const body = loader();
  body.load({
    key: "timeline",
    what: "the timeline",
    fetch: () => timelineOf(plan),
    show: (step) => fill(body.element, h(".panel", null, stepView(plan, step))),
  });
  return [predictionCard(plan), body.element];
}
