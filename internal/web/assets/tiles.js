// A tensor's tiles. Which ranges a rank holds is looked up in the plan's tables.

function openDim(dim) {
  if (!dim.ranges) {
    let bound = 0;
    dim.index = runningSum(dim.index);
    dim.ranges = dim.pieces.map((steps) => Array.from({ length: steps.length / 2 }, (_, i) => [(bound += steps[2 * i]), (bound += steps[2 * i + 1])]));
  }
  return dim;
}

const pieceAt = (dim, mesh, position) => dim.index[(dim.axes ?? []).reduce((at, a) => at * mesh.sizes[a] + coordinate(mesh, position, a), 0)];

// bands splits a dim wherever a range starts or stops, and lists the pieces that
// cover each part. Of the parts within one pixel, one stands for all.
function bands(dim, size, pixels) {
  const edges = [...new Set([0, size, ...dim.ranges.flat(2)])].sort((a, b) => a - b), at = new Map(edges.map((e, i) => [e, i]));
  const all = edges.slice(1).map((stop, i) => ({
    start: edges[i], stop, pieces: [], from: Math.round((edges[i] / size) * pixels), to: Math.round((stop / size) * pixels),
  }));
  dim.ranges.forEach((ranges, piece) => {
    for (const [start, stop] of ranges) for (let i = at.get(start); edges[i] < stop; i++) all[i].pieces.push(piece);
  });
  return all.filter((band) => band.to > band.from);
}

function traits(layout) {
  return [
    layout.uneven && badge("uneven"),
    layout.strided && badge("strided"),
    layout.copies > 1.000001 && badge(`replicated ×${Number(layout.copies.toFixed(2))}`, "replicated"),
    layout.terms > 1 && badge(`partial, ${layout.terms} terms`, "partial"),
  ];
}

function paintTile(c, [x, y, w, tall], holders, mesh, partial) {
  // Ranks that hold the same elements share the tile in slanted stripes.
  const stripes = Math.min(w, tall) < 6 ? 1 : Math.min(holders.length, 16);
  c.fillStyle = rankColour(mesh, holders[0]);
  c.fillRect(x, y, w, tall);
  if (stripes === 1 && !partial) return;
  c.save();
  c.beginPath();
  c.rect(x, y, w, tall);
  c.clip();
  for (let i = 0, left = x; stripes > 1 && left < x + w + tall; i++, left += 14) {
    c.fillStyle = rankColour(mesh, holders[Math.floor(((i % stripes) * holders.length) / stripes)]);
    c.fill(new Path2D(`M${left} ${y}h14.5l${-tall} ${tall}h-14.5z`));
  }
  c.fillStyle = RANK_INK + "80";
  for (let dx = 3; partial && dx < w; dx += 8) for (let dy = 3; dy < tall; dy += 8) c.fillRect(x + dx, y + dy, 2, 2);
  c.restore();
}

function labelTile(c, [x, y, w, tall], text) {
  const width = c.measureText(text).width + 10;
  if (width > w || tall < 15) return;
  c.fillStyle = "#ffffffd9";
  c.beginPath();
  c.roundRect(x + (w - width) / 2, y + tall / 2 - 7.5, width, 15, 4);
  c.fill();
  write(c, text, x + w / 2, y + tall / 2 + 0.5, RANK_INK);
}

// tilesView draws two dims of a layout, at one index of each other dim, above its mesh. It starts at
// the rank in the address, and tells rankChosen when the reader chooses another.
function tilesView(plan, layout, mesh, rankChosen) {
  const shape = layout.shape ?? [], dims = (layout.dims ?? []).map((id) => openDim(plan.dims[id]));
  const pieces = dims.map((dim) => mesh.ids.map((_, position) => pieceAt(dim, mesh, position)));
  const cut = (d) => dims[d].ranges.length > 1;
  const shown = shape.map((_, d) => d).sort((a, b) => cut(b) - cut(a) || shape[b] - shape[a]).slice(0, 2).sort((a, b) => a - b);
  while (shown.length < 2) shown.unshift(-1);
  const index = shape.map(() => 0), whole = { ranges: [[[0, 1]]] }, LEFT = 64, TOP = 20;
  let tileAt = () => null, rank = placeNumber("rank");

  const tiles = picture(`Tiles of ${layout.sharding}`, (c, width, height, theme) => {
    const [down, across] = shown, [rows, columns] = [[down, height - TOP - 8], [across, width - LEFT]].map(([d, pixels]) => bands(dims[d] ?? whole, shape[d] ?? 1, pixels));
    const keyOf = (row, column) => row * mesh.ids.length + column, holding = new Map();
    const inSlice = dims.map((dim, d) => dim.ranges.map((ranges) => shown.includes(d) || ranges.some(([a, b]) => a <= index[d] && index[d] < b)));
    mesh.ids.forEach((_, position) => {
      if (!inSlice.every((has, d) => has[pieces[d][position]])) return;
      const key = keyOf(pieces[down]?.[position] ?? 0, pieces[across]?.[position] ?? 0);
      (holding.get(key) ?? holding.set(key, []).get(key)).push(position);
    });
    const holdersOf = (row, column) => row.pieces.flatMap((r) => column.pieces.flatMap((k) => holding.get(keyOf(r, k)) ?? [])).sort((a, b) => a - b);
    const chosen = mesh.positions.get(rank), muted = theme("muted");
    for (const row of rows) for (const column of columns) {
      const holders = holdersOf(row, column), w = column.to - column.from, tall = row.to - row.from;
      if (!holders.length) continue;
      const box = [LEFT + column.from, TOP + row.from, w - (w > 8 ? 2 : 0), tall - (tall > 8 ? 2 : 0)];
      c.globalAlpha = chosen === undefined || holders.includes(chosen) ? 1 : 0.2;
      paintTile(c, box, holders, mesh, layout.terms > 1);
      if (w > 16 && tall > 14) labelTile(c, box, (layout.terms > 1 ? "Σ " : "") + idsText(holders.map((p) => mesh.ids[p]), 4));
    }
    c.globalAlpha = 1;
    // The chosen shard is outlined from its own ranges, since it may be thinner than a pixel.
    if (chosen !== undefined && inSlice.every((has, d) => has[pieces[d][chosen]])) {
      const spans = (d, pixels) => (d < 0 ? [[0, pixels]] : dims[d].ranges[pieces[d][chosen]].slice(0, 256).map((r) => r.map((n) => Math.round((n / shape[d]) * pixels))));
      c.strokeStyle = theme("ink");
      for (const [y0, y1] of spans(down, height - TOP - 8)) for (const [x0, x1] of spans(across, width - LEFT)) c.strokeRect(LEFT + x0 - 0.5, TOP + y0 - 0.5, Math.max(1, x1 - x0 - 1), Math.max(1, y1 - y0 - 1));
    }
    let free = 0;
    for (const row of down < 0 ? [] : rows) if (row.from >= free && row.from < height - TOP - 22) write(c, row.from && row.start, LEFT - 8, TOP + row.from, muted, "right"), (free = row.from + 14);
    if (down >= 0) write(c, shape[down], LEFT - 8, height - 8, muted, "right");
    free = 0;
    for (const column of across < 0 ? [] : columns) if (column.from >= free && column.from < width - LEFT - 90) write(c, column.from && column.start, LEFT + column.from, 8, muted, "left"), (free = column.from + 56);
    if (across >= 0) write(c, shape[across], width - 2, 8, muted, "right");
    tileAt = (e) => {
      const find = (list, pixel) => list.find((band) => band.from <= pixel && pixel < band.to);
      const row = find(rows, e.offsetY - TOP), column = find(columns, e.offsetX - LEFT);
      return row && column && { row, column, ranks: holdersOf(row, column).map((p) => mesh.ids[p]) };
    };
  });
  tiles.style.height = shown[0] < 0 ? "100px" : "264px";
  tiles.onmousemove = (e) => {
    const t = tileAt(e), span = (d) => (d === shown[0] ? `${t.row.start}:${t.row.stop}` : d === shown[1] ? `${t.column.start}:${t.column.stop}` : index[d]);
    tiles.title = t ? `[${shape.map((_, d) => span(d)).join(", ")}] on ${idsText(t.ranks, 16)}` : "";
  };
  // Each click goes on to the tile's next holder, and after the last to none.
  tiles.onclick = (e) => {
    const ranks = tileAt(e)?.ranks ?? [];
    choose(ranks[ranks.indexOf(rank) + 1], "push");
  };

  const planMesh = openMesh(plan.meshes[0]), outer = mesh.ids.every((id) => planMesh.positions.has(id)) ? planMesh : mesh;
  const grid = meshPicture(outer, mesh, () => rank, choose);
  const held = h("p.held", { "aria-live": "polite" }), controls = h(".controls");
  const rankInput = h("input", { id: "rank", type: "number", min: 0, oninput: (e) => choose(/^\d+$/.test(e.target.value) ? Number(e.target.value) : undefined, "replace") });

  function choose(next, entry) {
    rank = next;
    rankChosen(rank, entry);
    showRank();
  }

  function showRank() {
    if (document.activeElement !== rankInput) rankInput.value = rank ?? "";
    const position = mesh.positions.get(rank);
    if (rank === undefined) {
      fill(held, h("span.note", null, "Choose a rank to see its shard. Stripes are ranks with the same elements; dots are an unfinished reduction."));
    } else if (position === undefined) {
      fill(held, h("span.note", null, `${rankTitle(rank, planMesh, mesh)} holds none of this tensor.`));
    } else {
      const ranges = dims.map((dim, d) => dim.ranges[pieces[d][position]]);
      const text = (list) => list.slice(0, 8).map((r) => r.join(":")).join(" ") + (list.length > 8 ? ` … (${list.length} ranges)` : "") || "nothing";
      fill(held, `${rankTitle(rank, planMesh, mesh)} holds `, code(`[${ranges.map(text).join(", ")}]`),
        ", of shape ", code(`[${ranges.map((list) => list.reduce((n, [a, b]) => n + b - a, 0)).join(", ")}]`));
    }
    tiles.redraw();
    grid.redraw();
  }

  function showControls() {
    const pick = (label, slot) => h("label", null, label, h("select", {
      onchange(e) {
        const d = Number(e.target.value);
        if (shown[1 - slot] === d) shown[1 - slot] = shown[slot];
        shown[slot] = d;
        showControls();
        controls.querySelectorAll("select")[slot].focus();
        tiles.redraw();
      },
    }, shape.map((size, d) => h("option", { value: d, selected: d === shown[slot] }, `dim ${d} (${size})`))));
    const slice = (size, d) => !shown.includes(d) && cut(d) && h("label", null, `dim ${d} at`, h("input", {
      type: "number", min: 0, max: size - 1, value: index[d],
      oninput: (e) => ((index[d] = clamp(Math.floor(e.target.value), 0, size - 1)), tiles.redraw()),
    }));
    if (shape.length > 2) fill(controls, pick("Down", 0), pick("Across", 1), shape.map(slice));
  }

  showControls();
  showRank();
  return [controls, tiles, h(".controls", null, h("h3", null, "Mesh ", code(outer.text)), h("label", null, "Rank", rankInput)), grid, held];
}
