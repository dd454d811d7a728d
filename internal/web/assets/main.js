// The frame, the theme and the keys that work everywhere.

const main = h("main"), bar = h(".controls"), state = {}, dark = matchMedia("(prefers-color-scheme: dark)");

function setTheme(isDark) {
  document.documentElement.dataset.theme = isDark ? "dark" : "light";
  for (const canvas of document.querySelectorAll("canvas")) canvas.redraw();
}

const switchTheme = () => setTheme(document.documentElement.dataset.theme !== "dark");
dark.onchange = () => setTheme(dark.matches);
setTheme(dark.matches);

document.body.append(h("header", null, h("h1", null, "distattrd"), bar, h("button", { id: "theme", onclick: switchTheme }, "Light / dark")), main);

document.onkeydown = (e) => {
  if (e.ctrlKey || e.metaKey || e.altKey || e.target.matches("input:not([type=range]), select")) return;
  if (e.key === "/") {
    if (state.tab !== "Tensors") document.getElementById("tab-Tensors")?.click();
    document.getElementById("search")?.select();
    document.getElementById("search")?.focus();
    e.preventDefault();
  } else if (/^[1-9]$/.test(e.key)) {
    document.querySelectorAll("[role=tab]")[e.key - 1]?.click();
  }
};

const embedded = (id) => decodePlan(new Blob([Uint8Array.from(atob(document.getElementById(id).textContent), (c) => c.charCodeAt(0))]).stream());
if (document.getElementById("plan").textContent) {
  fill(bar, code(document.title));
  fill(main, planView({ ...(await embedded("plan")), fetchTimeline: () => embedded("timeline") }, state));
} else {
  serveViewer(main, bar, state);
}
