// @ts-check
// The page as one file, which carries its plan.

/**
 * carried returns a part that the file has.
 * @param {string} name
 * @returns {Promise<any>}
 */
function carried(name) {
  const base64 = document.getElementById(`part-${name}`)?.textContent ?? "";
  return decodePart(new Blob([Uint8Array.from(atob(base64), (c) => c.charCodeAt(0))]).stream());
}

/**
 * @param {number} rank
 * @returns {Promise<Program>}
 */
async function carriedProgram(rank) {
  const prefix = "part-program-";
  if (document.getElementById(prefix + rank)) return carried(`program-${rank}`);
  const ranks = [...document.querySelectorAll(`[id^=${prefix}]`)].map((part) => Number(part.id.slice(prefix.length)));
  throw new Failure("not_found", `the file has only rank ${idsText(ranks, 20)}, and distattrd lower --rank ${rank} prints any other`);
}

/**
 * @param {HTMLElement} main
 * @param {HTMLElement} bar
 */
async function showReport(main, bar) {
  const title = document.title;
  const plan = { ...(await carried("plan")), fetchTimeline: () => carried("timeline"), fetchProgram: carriedProgram };
  const search = document.getElementById("part-search") && (await carried("search"));
  if (search) plan.caption = "These figures, and every tab but Search, are those of candidate 1.";
  const tabs = { ...(search && { Search: () => searchTab(search, plan) }), ...planTabs(plan) };
  titleParts.subject = [title, plan.meshes[0].text.split("@")[0]].filter(Boolean).join(", ");
  fill(bar, code(title));
  addEventListener("hashchange", () => {
    readAddress();
    showPlan(main, plan, tabs);
  });
  showPlan(main, plan, tabs);
}
