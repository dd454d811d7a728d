// A chart of rows over time. The step's stages are one, and a pass's lanes another.

// lastBefore returns the last index whose value is at most x, or 0. The values ascend.
function lastBefore(values, x) {
  let low = 0, high = values.length;
  while (high - low > 1) {
    const middle = (low + high) >> 1;
    if (values[middle] <= x) low = middle;
    else high = middle;
  }
  return low;
}

// roundStep returns 1, 2 or 5 times a power of ten, which is at least n.
function roundStep(n) {
  const power = 10 ** Math.floor(Math.log10(n));
  return power * ([1, 2, 5].find((k) => k * power >= n) ?? 10);
}

// paintRow draws a row's slices from x = 0 to width. Those too narrow to tell apart are stacked in
// columns of one pixel, as high as the share of that time which they fill, so that gaps still show.
function paintRow(c, row, { from, scale, width, top, height, theme }) {
  const columns = new Map();
  for (let i = lastBefore(row.starts, from); i < row.starts.length; i++) {
    const start = (row.starts[i] - from) * scale, length = row.seconds(i) * scale;
    const left = Math.max(start, 0), right = Math.min(start + length, width), kind = row.kind(i);
    if (left >= width) break;
    if (right <= left) continue;
    if (length >= 6) {
      c.fillStyle = theme(kind);
      c.fillRect(left, top, Math.max(right - left - 0.75, 0), height);
      const text = height >= 13 && right - left > 9 ? row.text(i) : "";
      if (text && c.measureText(text).width < right - left - 3) write(c, text, (left + right) / 2, top + height / 2 + 1, "#10141c");
      continue;
    }
    if (!columns.has(kind)) columns.set(kind, new Float32Array(width));
    const shares = columns.get(kind);
    for (let x = Math.floor(left); x < right; x++) shares[x] += Math.min(right, x + 1) - Math.max(left, x);
  }
  const filled = new Float32Array(width);
  for (const kind of [...columns.keys()].sort()) {
    c.fillStyle = theme(kind);
    columns.get(kind).forEach((share, x) => {
      filled[x] += share;
      if (share > 0) c.fillRect(x, top + height * (1 - filled[x]), 1, height * share);
    });
  }
}

// trackChart draws rows over span seconds, with controls to zoom and pan. A row has a label, the ascending starts of
// its slices, and seconds, kind, text and title, which take a slice's index. Its missing is a stretch with no data.
// One slice is chosen, by click, by arrow keys or by the result's choose(row, index), and chosen is told of it,
// and of whether the reader chose it.
function trackChart({ label, rows, span, margin, chosen }) {
  const AXIS = 20, pitch = clamp(Math.floor(520 / rows.length), 2, 24), gap = pitch >= 10 ? 3 : pitch >= 4 ? 1 : 0;
  const zoom = h("select", { onchange: () => (centreOn(at), chart.redraw()) }, [1, 4, 16, 64, 256, 1024, 4096].map((n) => h("option", { value: n }, `×${n}`)));
  const pan = h("input", { type: "range", min: 0, max: 1, step: "any", value: 0, disabled: true, "aria-label": "Scroll in time", oninput: () => chart.redraw() });
  let at;
  const visible = () => span / zoom.value, first = () => pan.value * (span - visible());
  const middleOf = ([r, i]) => rows[r].starts[i] + rows[r].seconds(i) / 2;
  function centreOn(slice) {
    pan.disabled = zoom.value === "1";
    if (slice && !pan.disabled) pan.value = (middleOf(slice) - visible() / 2) / (span - visible());
  }

  const chart = picture(label, (c, fullWidth, height, themeNow) => {
    const colours = {}, theme = (name) => (colours[name] ??= themeNow(name));
    const width = Math.max(fullWidth - margin, 1), from = first(), scale = width / visible(), step = roundStep(90 / scale);
    c.translate(margin, 0);
    for (let k = Math.ceil(from / step); (k * step - from) * scale < width; k++) {
      const x = (k * step - from) * scale, unit = from + visible() >= 1 ? [1, "s"] : from + visible() >= 1e-3 ? [1e3, "ms"] : [1e6, "µs"];
      c.fillStyle = theme("line");
      c.fillRect(Math.round(x), AXIS - 4, 1, height);
      if (x < width - 30) write(c, `${Number((k * step * unit[0]).toPrecision(9))} ${unit[1]}`, x, 8, theme("muted"));
    }
    rows.forEach((row, r) => {
      const top = AXIS + r * pitch;
      if (r % Math.ceil(14 / pitch) === 0) write(c, row.label, -8, top + (pitch - gap) / 2 + 1, theme("muted"), "right");
      if (row.missing) {
        const [left, right] = row.missing.map((t) => clamp((t - from) * scale, 0, width));
        c.fillStyle = theme("missing");
        c.fillRect(left, top, right - left, pitch - gap);
      }
      paintRow(c, row, { from, scale, width, top, height: pitch - gap, theme });
    });
    if (!at) return;
    const [r, i] = at, left = (rows[r].starts[i] - from) * scale, right = left + rows[r].seconds(i) * scale;
    if (right < 0 || left > width) return;
    c.strokeStyle = theme("ink");
    c.lineWidth = 2;
    c.strokeRect(Math.max(left, 0), AXIS + r * pitch - 1, Math.max(Math.min(right, width) - Math.max(left, 0), 1), pitch - gap + 2);
  });
  chart.style.height = `${AXIS + rows.length * pitch + 4}px`;
  chart.tabIndex = 0;

  // nearest returns the slice of a row that is at a time, or else closest to it.
  function nearest(r, time) {
    const row = rows[r];
    if (!row?.starts.length) return null;
    const i = lastBefore(row.starts, time);
    return [r, row.starts[i + 1] - time < time - row.starts[i] - row.seconds(i) ? i + 1 : i];
  }
  const under = (e) => nearest(Math.floor((e.offsetY - AXIS) / pitch), first() + ((e.offsetX - margin) / (chart.clientWidth - margin)) * visible());
  function choose(slice, byReader) {
    if (!slice) return;
    at = slice;
    const [r, i] = at;
    if (rows[r].starts[i] > first() + visible() || rows[r].starts[i] + rows[r].seconds(i) < first()) centreOn(at);
    chart.redraw();
    chosen(r, i, byReader);
  }
  chart.onclick = (e) => choose(under(e), true);
  chart.onmousemove = (e) => {
    const [r, i] = under(e) ?? [];
    chart.title = rows[r]?.title(i) ?? "";
  };
  chart.onkeydown = (e) => {
    if (!at) return;
    const [r, i] = at, last = rows[r].starts.length - 1;
    const along = { ArrowLeft: i - 1, ArrowRight: i + 1, Home: 0, End: last }[e.key];
    const across = { ArrowUp: rows.findLastIndex((row, k) => k < r && row.starts.length), ArrowDown: rows.findIndex((row, k) => k > r && row.starts.length) }[e.key];
    if (along === undefined && across === undefined) return;
    e.preventDefault();
    choose(along === undefined ? nearest(across, middleOf(at)) : [r, clamp(along, 0, last)], true);
  };
  return { elements: [chart, h(".controls", null, h("label", null, "Zoom", zoom), pan)], choose: (r, i) => choose([r, i], false) };
}
