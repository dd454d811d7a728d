// The collectives, alike ones folded and the dearest first.

function collectivesTab(plan) {
  const groups = plan.collectives ?? [], timed = plan.summary.commSeconds > 0;
  if (!plan.completed) return card("Collectives", notWorkedOut(plan, "its communication"));
  if (!groups.length) return card("Collectives", note("The plan has no communication."));
  const runs = (g) => g.runs * g.indexes.length, received = (g) => g.eachBytes * runs(g), cost = (g) => (timed ? g.seconds : received(g));
  const entry = (g) => h("details", { open: g === groups[0] },
    h("summary", null, badge(g.kind, "collective"), g.pass === "backward" && [" ", badge("backward")], g.runs !== 1 && [" ", badge(`${count(g.runs)} times`)], g.axes && ` over ${g.axes}`, " of ", code(g.label), h("span.note", null, ` for ${g.op}`)),
    h("p", null, h("code.sharding", null, g.from), " → ", h("code.sharding", null, g.to), g.groupSize > 0 && `, in groups of ${g.groupSize}`,
      h("span.note", null, ` (collective ${idsText(g.indexes, 8)})`)),
    explanation(g.why, "distattrd explain"));
  const bar = (g) => h("span.bar.cost", null, h("span", { "data-part": "parameters", style: { width: percent(cost(g), cost(groups[0])) } }));
  const time = (s) => (timed ? [duration(s)] : []), timeHeading = timed ? ["#Time"] : [];
  const total = (pass, of) => groups.reduce((sum, g) => sum + (g.pass === pass ? of(g) : 0), 0);
  const passRow = (pass) => [pass, count(total(pass, runs)), bytes(total(pass, received)), ...time(total(pass, (g) => g.seconds))];
  return [
    card("By kind", table(["Kind", "#Count", "#Calls", "#Received", ...timeHeading], plan.summary.collectives,
      (t) => [badge(t.kind, "collective"), count(t.count), count(t.calls), bytes(t.recvBytes), ...time(t.seconds)])),
    plan.summary.derivedBackward && card("By pass", table(["Pass", "#Count", "#Received", ...timeHeading], ["forward", "backward", "optimizer"], passRow)),
    card(timed ? "By time" : "By bytes received", table(["Collective", "#Count", "#Each", "#Received", ...timeHeading, ""], groups,
      (g) => [entry(g), count(runs(g)), bytes(g.eachBytes), bytes(received(g)), ...time(g.seconds), bar(g)])),
  ];
}
