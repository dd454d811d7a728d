// Memory: each stage against the device, and one stage over the step.

// stageParts returns the names and sizes that add up to a stage's peak.
function stageParts(stage, summary) {
  const parts = [["parameters", stage.parameterBytes], ["gradients", stage.gradientBytes], ["optimizer", stage.optimizerBytes],
    ["state", stage.stateBytes], ["constants", stage.constantBytes], ["graph region", stage.graphRegionBytes],
    ["framework", stage.frameworkBytes], ["reserve", summary.reserveBytes]].map(([name, n]) => [name, Number(n)]);
  const padding = stage.peakBytes - parts.reduce((sum, [, n]) => sum + n, 0);
  return [...parts, ["padding", padding]].filter(([, n]) => n > 0);
}

// heldTable adds up a rank's memory at a moment when its graph region has so many bytes of one microbatch, and of the others.
function heldTable(stage, summary, own, others) {
  const more = stage.microbatchesInFlight - 1;
  const region = [
    [more > 0 ? "graph region: this microbatch's buffers" : "graph region: buffers", own],
    [`graph region: kept for ${count(more)} more microbatch${more === 1 ? "" : "es"} in flight`, others],
    ["graph region: unused at this moment", stage.graphRegionBytes - own - others],
  ];
  const rows = stageParts(stage, summary).flatMap(([part, n]) => (part === "graph region" ? region : [[part, n]]).map((row) => [part, ...row]));
  const row = ([part, name, n]) => [[part && h("i", { "data-part": part }), name], h("span", { title: `${n} bytes` }, bytes(n)), share(n, stage.peakBytes)];
  return h(".whole-rank", null, table(["A rank holds", "#Size", "#Share"], [...rows.filter(([, , n]) => n > 0), [null, "in all", Number(stage.peakBytes)]], row));
}

// aliveBytes returns the sum of the sizes of the buffers that are alive in each tick from first to last.
function aliveBytes({ starts, ticks }, sizes, first, last) {
  const changes = new Array(last - first + 1).fill(0);
  sizes.forEach((size, i) => {
    changes[starts[i] - first] += size;
    changes[starts[i] + ticks[i] - first] -= size;
  });
  return runningSum(changes).slice(0, -1);
}

function stageBar(stage, summary) {
  const device = Number(summary.memoryBytes), scale = Math.max(device, summary.peakBytes);
  return h("span.bar", null,
    stageParts(stage, summary).map(([name, n]) => h("span", { "data-part": name, title: `${name}: ${bytes(n)}`, style: { width: percent(n, scale) } })),
    device > 0 && h("span.limit", { title: `device: ${bytes(device)}`, style: { left: percent(device, scale) } }));
}

// Each op has three ticks. A derived backward pass mirrors them, and the optimizer's calls come last.
function moment(summary, tick) {
  const forward = 3 * summary.ops, end = summary.derivedBackward ? 2 * forward : forward;
  if (tick >= end) return { short: "optimizer", axis: "optimizer", long: "in the optimizer's step" };
  const when = ["before", "during", "after"][tick % 3], op = Math.floor(Math.min(tick, 2 * forward - 1 - tick) / 3);
  if (tick < forward) return { op, short: `${op}`, axis: `op ${op}`, long: `${when} op ${op}` };
  return { op, short: `back ${op}`, axis: `back through op ${op}`, long: `${when} the backward pass of op ${op}` };
}

function timeline(plan, stage, buffers) {
  if (!plan.completed) return notWorkedOut(plan, "its activations");
  if (!buffers.names) return note("This stage has no graph region, since it has no ops.");
  const all = buffers.names.map((_, i) => i), { starts, ticks } = buffers, at = (tick) => moment(plan.summary, tick);
  const first = starts.reduce((a, b) => Math.min(a, b)), last = all.reduce((end, i) => Math.max(end, starts[i] + ticks[i]), first + 1);
  // The planner finds its peak among the aligned sizes, and adds the other microbatches to what is alive then.
  const own = aliveBytes(buffers, buffers.bytes, first, last);
  const taken = aliveBytes(buffers, buffers.bytes.map((n) => Math.ceil(n / plan.alignment) * plan.alignment), first, last);
  const peak = taken.reduce((best, n, t) => (n > taken[best] ? t : best), 0);
  const others = Number(stage.activationBytes) + Number(stage.bufferBytes) - own[peak], alive = own.map((n) => n + others);
  const top = Math.max(alive[peak], stage.graphRegionBytes, 1), LEFT = 76, list = h("div");
  const slider = h("input", { type: "range", min: 0, max: alive.length - 1, value: peak, "aria-label": "Point in the step", oninput: () => go(Number(slider.value)) });
  const zoom = h("select", { onchange: () => ((centre = now), chart.redraw()) }, [1, 4, 16, 64, 256].map((n) => h("option", { value: n }, `×${n}`)));
  let now = peak, centre = peak;
  const inView = () => {
    const span = Math.ceil(alive.length / zoom.value);
    return [clamp(centre - (span >> 1), 0, alive.length - span), span];
  };

  const chart = picture("Bytes alive in the graph region over the step", (c, width, height, theme) => {
    const [from, span] = inView(), w = width - LEFT, floor = height - 20, muted = theme("muted");
    const y = (n) => floor - (n / top) * (floor - 22), x = (t) => LEFT + ((t - from + 0.5) / span) * w;
    for (let i = 0; i <= 4; i++) {
      c.fillStyle = theme("line");
      c.fillRect(LEFT, Math.round(y((top * i) / 4)), w, 1);
      write(c, bytes((top * i) / 4), LEFT - 8, y((top * i) / 4), muted, "right");
      if (i % 2 === 0 || w > 560) write(c, at(first + from + Math.floor(((span - 1) * i) / 4)).axis, LEFT + (w * i) / 4, height - 8, muted, ["left", "center", "center", "center", "right"][i]);
    }
    // A column shows the most of its ticks, so that no peak falls between pixels.
    c.fillStyle = theme("graph");
    for (let column = 0; column < w; column++) {
      const start = from + Math.floor((column * span) / w), stop = Math.max(start + 1, from + Math.floor(((column + 1) * span) / w));
      const most = y(alive.slice(start, stop).reduce((a, b) => Math.max(a, b), 0));
      c.fillRect(LEFT + column, most, 1, floor - most);
    }
    c.fillStyle = theme("others");
    c.fillRect(LEFT, y(others), w, floor - y(others));
    c.fillStyle = theme("ink");
    c.fillRect(x(now) - 1, 18, 2, floor - 18);
    if (peak >= from && peak < from + span) write(c, `peak ${bytes(alive[peak])}`, clamp(x(peak), LEFT + 50, width - 50), 8, theme("ink"));
  });
  chart.style.height = "210px";
  chart.onclick = (e) => {
    const [from, span] = inView();
    go(clamp(from + Math.floor(((e.offsetX - LEFT) / (chart.clientWidth - LEFT)) * span), from, from + span - 1));
  };

  function go(t) {
    const [from, span] = inView(), tick = first + t, { op, long } = at(tick);
    if (t < from || t >= from + span) centre = t;
    slider.value = now = t;
    const here = all.filter((i) => starts[i] <= tick && tick < starts[i] + ticks[i]).sort((a, b) => buffers.bytes[b] - buffers.bytes[a]);
    fill(list,
      h("h3.alive", null, `${bytes(alive[t])} alive${t === peak ? " at the peak," : ""} ${long} `, code(plan.ops?.[op] ?? "")),
      h(".beside.even", null, heldTable(stage, plan.summary, own[t], others), table(["Buffer", "Kind", "#Size", "#Offset", "#Alive for ops"], here, (i) => [code(buffers.names[i]), buffers.kinds[i], bytes(buffers.bytes[i]),
        count(buffers.offsets[i]), `${at(starts[i]).short}–${at(starts[i] + ticks[i] - 1).short}`], 20)));
    chart.redraw();
  }

  go(peak);
  return [chart, h(".controls", null, slider, h("label", null, "Zoom", zoom), h("button", { onclick: () => go(peak) }, "Go to the peak")),
    others > 0 && legendOf({ graph: "one microbatch", others: `the others of the ${count(stage.microbatchesInFlight)} in flight` }), list];
}

function memoryTab(plan) {
  const { summary } = plan, device = Number(summary.memoryBytes), legend = h("p.legend"), step = h("div");
  if (!summary.stages.length) return card("Memory", note("The plan has no stages."));
  const buttons = summary.stages.map((stage, i) => h("button.stage", { onclick: () => choose(i) },
    h("span", null, `ranks ${ranksText(stage.ranks)}`), stageBar(stage, summary),
    h(device && stage.peakBytes > device ? "span.number.bad" : "span.number", null, bytes(stage.peakBytes), device > 0 && ` of ${bytes(device)}`)));
  function choose(i) {
    remember(stageChanges(summary.stages, i), "push");
    show(i);
  }
  function show(i) {
    const stage = summary.stages[i];
    buttons.forEach((b, k) => b.setAttribute("aria-pressed", k === i));
    fill(legend, stageParts(stage, summary).map(([name, n]) => h("span", null, h("i", { "data-part": name }), `${name} ${bytes(n)}`)));
    fill(step, card(`The graph region of ranks ${ranksText(stage.ranks)} over the step`, timeline(plan, stage, plan.stages[i])));
  }
  show(chosenStage(summary.stages) ?? Math.max(0, summary.stages.findIndex((s) => s.peakBytes === summary.peakBytes)));
  return [card("Memory on each rank, by stage", h(".stages", null, buttons), legend, summary.notCounted.map((text) => note(`Not counted: ${text}`))), step];
}
