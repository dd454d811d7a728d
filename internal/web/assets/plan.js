// One plan: its headline figures and its tabs.

const decodePart = (gzipped) => new Response(gzipped.pipeThrough(new DecompressionStream("gzip"))).json();

const warningsOf = (plan) => [...(plan.warnings ?? []), ...plan.summary.notCounted.map((text) => `Not counted: ${text}`)];

function figures({ summary: s, completed }) {
  const figure = (label, value, ...more) => h(".card.figure", null, h("span.note", null, label), h("strong", null, value), h("span.note", null, more));
  const heaviest = s.stages.find((stage) => stage.peakBytes === s.peakBytes), calls = s.collectives.reduce((n, t) => n + t.count, 0);
  const verdict = { yes: "fits", no: `over by ${bytes(s.overBytes)}` }[s.fits] ?? "fit unknown";
  return h(".figures", null,
    figure("Mesh", meshText(s.mesh || "none").split(/(?<=,)/).map((axis) => [axis, h("wbr")]), `${some(s.ranks, "rank")}, ${some(s.ops, "op")}`, s.opsWithoutRule > 0 && `, ${s.opsWithoutRule} without a rule`),
    figure(["Peak on a rank ", badge(verdict, s.fits)], [bytes(s.peakBytes), s.memoryBytes > 0 && [" ", h("small", null, `of ${bytes(s.memoryBytes)}`)]], heaviest && stageBar(heaviest, s)),
    figure("Parameters on a rank", bytes(s.parameterBytes), completed ? `and a graph region of ${bytes(s.activationBytes)}` : "activations are not worked out"),
    !completed && figure("Communication", "Not worked out", "the program is stored as stated"),
    completed && figure(s.derivedBackward ? "Received forwards and back" : "Received in one pass", bytes(s.recvBytes),
      `in ${some(calls, "collective")}`, s.commSeconds > 0 && `, ${duration(s.commSeconds)}`,
      s.microbatches > 1 && `, for one microbatch; ${bytes(s.stepRecvBytes)} for a step of ${count(s.microbatches)}`),
    s.prediction && figure(`Predicted ${s.prediction.tokenSeconds > 0 ? "token" : "step"} on ${s.prediction.gpu}`, duration(s.prediction.tokenSeconds || s.stepSeconds), timeBar(s)));
}

// notWorkedOut stands in for what only planning gives, of a program that is stored as stated.
function notWorkedOut(plan, what) {
  return [
    h("p", null, `Not worked out. This program is stored as stated, so nothing is known of ${what}.`),
    note("To plan it, give it a plan file: ", code(`distattrd push ${plan.name ?? "NAME"} --spec FILE`), ". Through the API, put it with ", code("complete"), " set."),
  ];
}

/** @typedef {Record<string, () => unknown>} Tabs What makes each tab's elements, by its name. */

// planTabs returns those of a plan, whose fetchTimeline and fetchProgram give its further parts.
function planTabs(plan, moreTabs = {}) {
  const tabs = { Tensors: () => tensorsTab(plan), Memory: () => memoryTab(plan), Collectives: () => collectivesTab(plan), Time: () => timeTab(plan), ...moreTabs };
  if (warningsOf(plan).length) tabs.Warnings = () => card("Warnings", table(["Warning"], warningsOf(plan), (text) => [text]));
  return tabs;
}

// showPlan fills main with a plan, at the place that the address has. What had the focus gets it back.
function showPlan(main, plan, tabs) {
  const names = Object.keys(tabs), panel = h(".panel", { role: "tabpanel" }), focused = document.activeElement.id;
  const buttons = names.map((name, i) => h("button", {
    role: "tab", id: `tab-${name}`, "aria-keyshortcuts": i + 1, onclick: () => choose(i),
    onkeydown: (e) => buttons[(i + { ArrowRight: 1, ArrowLeft: names.length - 1 }[e.key]) % names.length]?.click(),
  }, name, name === "Warnings" && [" ", badge(String(warningsOf(plan).length), "unknown")]));
  function choose(index) {
    remember({ tab: names[index].toLowerCase() }, "push");
    show(names[index]);
    buttons[index].focus();
  }
  function show(name) {
    titleParts.detail = name;
    showTitle();
    buttons.forEach((b, i) => {
      b.setAttribute("aria-selected", names[i] === name);
      b.tabIndex = names[i] === name ? 0 : -1;
    });
    panel.setAttribute("aria-labelledby", `tab-${name}`);
    fill(panel, tabs[name]());
  }
  show(names.find((name) => name.toLowerCase() === place.tab?.toLowerCase()) ?? names[0]);
  fill(main, figures(plan), plan.caption && note(plan.caption), h(".tabs", { role: "tablist" }, buttons), panel);
  document.getElementById(focused)?.focus({ preventScroll: true });
}
