// The scripts are joined into one module. This one has what the others share.

/**
 * h makes an element from "tag.class". Strings among the children become text
 * nodes, and nothing in the page parses markup, so names are safe to pass.
 * @param {string} spec
 * @param {Record<string, any> | null} [attrs]
 * @param {...unknown} children
 * @returns {any}
 */
function h(spec, attrs, ...children) {
  const [tag, ...classes] = spec.split(".");
  const el = document.createElement(tag || "div");
  el.classList.add(...classes);
  for (const [key, value] of Object.entries(attrs ?? {})) {
    if (key.startsWith("on")) el.addEventListener(key.slice(2), value);
    else if (key === "style") Object.assign(el.style, value);
    else if (value !== false && value != null) el.setAttribute(key, value);
  }
  return fill(el, ...children);
}

const filledFrom = new WeakMap();

function fill(el, ...children) {
  filledFrom.delete(el);
  el.replaceChildren(...children.flat(3).filter((c) => c != null && c !== false));
  return el;
}

// fillIfChanged leaves an element alone while its data stay the same, so that it keeps its focus and its open menu.
function fillIfChanged(el, data, render) {
  const text = JSON.stringify(data);
  if (filledFrom.get(el) === text) return;
  fill(el, render());
  filledFrom.set(el, text);
}

const clamp = (n, low, high) => Math.max(low, Math.min(high, n));
const percent = (part, whole) => `${whole ? (100 * part) / whole : 0}%`;
const badge = (text, kind = text) => h("span.badge", { "data-kind": kind }, text);
const note = (...text) => h("p.note", null, text);
const problem = (...text) => h("p.bad", null, text);
const card = (title, ...body) => h("section.card", null, h("h2", null, title), body);
const code = (text) => h("code", null, text);

function runningSum(differences) {
  let sum = 0;
  return (differences ?? []).map((d) => (sum += d));
}

// idsText writes ascending runs as "0-7", and stops after a few.
function idsText(ids, most = 6) {
  const runs = [];
  for (const id of ids) {
    if (runs.at(-1)?.[1] === id - 1) runs.at(-1)[1] = id;
    else runs.push([id, id]);
  }
  return runs.slice(0, most).map(([a, b]) => (a === b ? a : `${a}-${b}`)).join(",") + (runs.length > most ? ",…" : "");
}

// ranksText shortens a list such as "0-3,8" at a whole entry.
const ranksText = (list, most = 4) => list.split(",", most + 1).map((run, i) => (i < most ? run : "…")).join(",");

// table shows items a page at a time. A heading that starts with "#" is of a column of numbers.
function table(headings, items, row, page = 100) {
  const align = (i) => (headings[i].startsWith("#") ? ".number" : "");
  const body = h("tbody"), more = h("button", { onclick: extend });
  function extend() {
    const shown = body.children.length;
    body.append(...items.slice(shown, shown + page).map((item) => h("tr", null, row(item).map((cell, i) => h("td" + align(i), null, cell)))));
    more.hidden = shown + page >= items.length;
    more.textContent = `Show more (${count(items.length - shown - page)} left)`;
  }
  extend();
  const head = h("tr", null, headings.map((text, i) => h("th" + align(i), null, text.replace("#", ""))));
  return h(".table", null, h("table", null, h("thead", null, head), body), more);
}

/** @typedef {(c: CanvasRenderingContext2D, width: number, height: number, theme: (name: string) => string) => void} Paint */

// picture returns a canvas that calls paint whenever its size or the theme changes, and on redraw().
function picture(label, paint) {
  const canvas = h("canvas", { role: "img", "aria-label": label, onthemechange: () => canvas.redraw() });
  canvas.redraw = () => {
    const { clientWidth: width, clientHeight: height } = canvas;
    if (!width) return;
    canvas.width = width * devicePixelRatio;
    canvas.height = height * devicePixelRatio;
    const c = canvas.getContext("2d"), style = getComputedStyle(canvas);
    c.scale(devicePixelRatio, devicePixelRatio);
    c.font = `11px ${style.fontFamily}`;
    c.textBaseline = "middle";
    paint(c, width, height, (name) => style.getPropertyValue("--" + name));
  };
  new ResizeObserver(canvas.redraw).observe(canvas);
  return canvas;
}

function write(c, text, x, y, colour, align = "center") {
  c.fillStyle = colour;
  c.textAlign = align;
  c.fillText(text, x, y);
}

function explanation(why, command) {
  if (!why) return note("Only the first rows carry an explanation. For this one, run ", code(command), ".");
  const link = ([tensor, sharding, op], i, chain) => [
    i === chain.links.length / 2 && chain.skipped > 0 && h("li.note", null, `${count(chain.skipped)} more`),
    h("li", null, code(tensor), " ", h("code.sharding", null, sharding), op && h("span.note", null, ` via ${op}`)),
  ];
  return [
    h("p", null, code(why.subject), `: ${why.reason}.`),
    (why.chains ?? []).map((chain) => h(".chain", null,
      h("p", null, badge(chain.axis, "axis"), " comes from ", code(chain.origin)),
      h("ol", null, chain.links.map((l, i) => link(l, i, chain))))),
  ];
}
