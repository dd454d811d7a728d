// The frame, and the keys that work everywhere.

const main = h("main"), bar = h(".controls");

followTheme();
readAddress();
document.body.append(h("header", null, h("h1", null, "distattrd"), bar, h("button", { id: "theme", onclick: switchTheme }, "Light / dark")), main);

document.onkeydown = (e) => {
  if (e.ctrlKey || e.metaKey || e.altKey || e.target.matches("input:not([type=range]), select")) return;
  if (e.key === "/") {
    if (!document.getElementById("search")) document.getElementById("tab-Tensors")?.click();
    document.getElementById("search")?.select();
    document.getElementById("search")?.focus();
    e.preventDefault();
  } else if (/^[1-9]$/.test(e.key)) {
    document.querySelectorAll("[role=tab]")[e.key - 1]?.click();
  }
};

if (document.getElementById("part-plan")) showReport(main, bar);
else serveViewer(main, bar);
