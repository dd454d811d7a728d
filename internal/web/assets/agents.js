// @ts-check
// The agents of one version.

/** @param {any} agent */
function agentRow(agent) {
  const { report } = agent;
  const state = agent.live ? report?.state || "claimed" : "gone";
  /** @type {Record<string, string>} */
  const kinds = { ready: "yes", failed: "no", gone: "no" };
  /** @type {{bytes: string}[]} */
  const ranks = report?.ranks ?? [];
  return [
    code(agent.id), agent.host, idsText(agent.ranks), badge(state, kinds[state] ?? "unknown"), report?.version ?? "",
    bytes(ranks.reduce((sum, rank) => sum + Number(rank.bytes), 0)), report?.weights?.id ?? "", report?.detail ?? "", when(agent.time),
  ];
}

/** @param {any} status */
function agentsView(status) {
  const headings = ["Agent", "Host", "Ranks", "State", "#Version", "#Held", "Weights", "Detail", "Changed"];
  return [
    h("p.ready", null,
      `${count(status.ready)} of ${count(status.ranks)} ranks are ready at version ${status.version}.`,
      status.missing && ` Missing: ${ranksText(status.missing, 40)}.`),
    h("span.bar", null, h("span", { "data-part": "graph region", style: { width: percent(status.ready, status.ranks) } })),
    status.agents.length > 0 && table(headings, status.agents, agentRow),
  ];
}

/**
 * agentsTab asks for the agents' reports again at each round.
 * @param {string} name
 * @param {string} version
 */
function agentsTab(name, version) {
  const body = h(".follows", { onround: update });
  let asking = false;

  async function update() {
    if (asking) return;
    asking = true;
    const status = await call("GetStatus", { name, version }, AbortSignal.timeout(CALL_TIMEOUT)).catch((e) => ({ error: e.message }));
    asking = false;
    fillIfChanged(body, status, () => (status.error ? problem(`The agents cannot be shown: ${status.error}.`) : agentsView(status)));
  }

  update();
  return card("Agents", body);
}
