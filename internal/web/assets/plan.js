// One plan: its headline figures and its tabs.

const decodePlan = (gzipped) => new Response(gzipped.pipeThrough(new DecompressionStream("gzip"))).json();

function figures({ summary: s }) {
  const figure = (label, value, ...more) => h(".card.figure", null, h("span.note", null, label), h("strong", null, value), h("span.note", null, more));
  const heaviest = s.stages.find((stage) => stage.peakBytes === s.peakBytes), calls = s.collectives.reduce((n, t) => n + t.count, 0);
  const verdict = { yes: "fits", no: `over by ${bytes(s.overBytes)}` }[s.fits] ?? "fit unknown";
  return h(".figures", null,
    figure("Mesh", (s.mesh || "none").split(/(?<=,)/).map((axis) => [axis, h("wbr")]), `${some(s.ranks, "rank")}, ${some(s.ops, "op")}`, s.opsWithoutRule > 0 && `, ${s.opsWithoutRule} without a rule`),
    figure(["Peak on a rank ", badge(verdict, s.fits)], bytes(s.peakBytes) + (s.memoryBytes > 0 ? ` of ${bytes(s.memoryBytes)}` : ""), heaviest && stageBar(heaviest, s)),
    figure("Parameters on a rank", bytes(s.parameterBytes), `and ${bytes(s.activationBytes)} of activations`),
    figure(s.derivedBackward ? "Received forwards and back" : "Received in one pass", bytes(s.recvBytes), `in ${some(calls, "collective")}`, s.commSeconds > 0 && `, ${seconds(s.commSeconds)}`),
    s.prediction && figure(`Predicted ${s.prediction.tokenSeconds > 0 ? "token" : "step"} on ${s.prediction.gpu}`, roughly(s.prediction.tokenSeconds || s.stepSeconds), timeBar(s)));
}

// planView shows a plan, whose fetchTimeline gives its predicted step. state outlives it, so that another version opens at the same place.
function planView(plan, state, moreTabs = {}) {
  const warnings = [...(plan.warnings ?? []), ...plan.summary.notCounted.map((text) => `Not counted: ${text}`)];
  const tabs = { Tensors: () => tensorsTab(plan, state), Memory: () => memoryTab(plan), Collectives: () => collectivesTab(plan), Time: () => timeTab(plan, state), ...moreTabs };
  if (warnings.length) tabs.Warnings = () => card("Warnings", table(["Warning"], warnings, (text) => [text]));
  const names = Object.keys(tabs), panel = h(".panel", { role: "tabpanel" });
  const buttons = names.map((name, i) => h("button", {
    role: "tab", id: `tab-${name}`, "aria-keyshortcuts": i + 1, onclick: () => (show(name), buttons[i].focus()),
    onkeydown: (e) => buttons[(i + { ArrowRight: 1, ArrowLeft: names.length - 1 }[e.key]) % names.length]?.click(),
  }, name, name === "Warnings" && [" ", badge(String(warnings.length), "unknown")]));
  function show(name) {
    state.tab = name;
    buttons.forEach((b, i) => {
      b.setAttribute("aria-selected", names[i] === name);
      b.tabIndex = names[i] === name ? 0 : -1;
    });
    panel.setAttribute("aria-labelledby", `tab-${name}`);
    fill(panel, tabs[name]());
  }
  show(names.includes(state.tab) ? state.tab : names[0]);
  return [figures(plan), h(".tabs", { role: "tablist" }, buttons), panel];
}
