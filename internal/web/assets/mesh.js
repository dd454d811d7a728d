// The mesh, as a grid of ranks.

// openMesh adds the tables that drawing needs to a mesh of the plan, once.
function openMesh(mesh) {
  if (!mesh.positions) {
    mesh.ids = runningSum(mesh.ids);
    mesh.sizes ??= [];
    mesh.positions = new Map(mesh.ids.map((id, position) => [id, position]));
    mesh.strides = mesh.sizes.map((_, a) => mesh.sizes.slice(a + 1).reduce((x, y) => x * y, 1));
    mesh.minor = mesh.sizes.findLast((size) => size > 1) ?? 1;
  }
  return mesh;
}

const coordinate = (mesh, position, axis) => Math.floor(position / mesh.strides[axis]) % mesh.sizes[axis];
const coordinates = (mesh, position) => mesh.names.map((name, a) => `${name}=${coordinate(mesh, position, a)}`).join(" ");

// rankTitle names a rank with its coordinates in the plan's mesh. A stage's mesh is a slice of that, which counts its own
// from 0. Those in a tensor's mesh are added only if it is arranged otherwise.
function rankTitle(rank, planMesh, mesh) {
  const inPlan = planMesh.positions.get(rank), inOwn = mesh.positions.get(rank);
  const agrees = (name, a) => name === planMesh.names[a] &&
    (mesh.sizes[a] < planMesh.sizes[a] || (mesh.sizes[a] === planMesh.sizes[a] && coordinate(mesh, inOwn, a) === coordinate(planMesh, inPlan, a)));
  const parts = [];
  if (inPlan !== undefined) parts.push(coordinates(planMesh, inPlan));
  if (inOwn !== undefined && (inPlan === undefined || !mesh.names.every(agrees))) parts.push(`${coordinates(mesh, inOwn)} in the tensor's mesh`);
  return parts.length ? `Rank ${rank} (${parts.join("; ")})` : `Rank ${rank}`;
}

// Hue follows the minor axis and lightness the others, so that neighbours on either differ.
function rankColour(mesh, position) {
  const rows = mesh.ids.length / mesh.minor, row = Math.floor(position / mesh.minor);
  const along = rows > 1 ? row / (rows - 1) : 0.3;
  const hue = 250 + (360 * ((position % mesh.minor) + (rows > 2 ? 0.6 * along : 0))) / mesh.minor;
  return `oklch(${0.74 + 0.12 * along} ${0.125 - 0.04 * along} ${hue})`;
}

const RANK_INK = "#151a23";
let paintedMesh = {};

// meshPicture draws outer, and colours those of its ranks that are in inner.
function meshPicture(outer, inner, chosen, choose) {
  const size = outer.ids.length;
  // A row is whole minor axes, as many as keep the grid wide and low.
  let columns = outer.minor;
  for (const stride of outer.strides.toReversed()) if (stride > columns && stride <= Math.sqrt(size * 8)) columns = stride;
  while (size / columns > columns && columns * 2 <= size) columns *= 2;
  if (columns > 64) columns = Math.min(columns, 2 ** Math.ceil(Math.log2(Math.sqrt(size * 4))));
  const rows = Math.ceil(size / columns), height = Math.min(rows * 30, 180);
  const cellWidth = () => Math.min(canvas.clientWidth / columns, 120);
  const canvas = picture(`Mesh ${outer.text}. The arrow keys choose a rank.`, (c, _, __, theme) => {
    const w = cellWidth(), tall = height / rows, gap = Math.min(w, tall) > 12 ? 3 : Math.min(w, tall) > 4 ? 1 : 0;
    const [absent, muted, ink] = ["line", "muted", "ink"].map(theme);
    // Colouring thousands of ranks takes longer than a frame, and most tensors share a mesh.
    const { width: across, height: down } = canvas, key = [across, down, ink].join();
    if (paintedMesh.inner === inner && paintedMesh.key === key) {
      c.putImageData(paintedMesh.image, 0, 0);
    } else {
      outer.ids.forEach((id, i) => {
        const x = (i % columns) * w, y = Math.floor(i / columns) * tall, position = inner.positions.get(id);
        c.fillStyle = position === undefined ? absent : rankColour(inner, position);
        c.fillRect(x, y, w - gap, tall - gap);
        if (tall >= 14 && w > 8 * String(id).length + 4) write(c, id, x + (w - gap) / 2, y + (tall - gap) / 2 + 1, position === undefined ? muted : RANK_INK);
      });
      paintedMesh = { inner, key, image: c.getImageData(0, 0, across, down) };
    }
    const i = outer.positions.get(chosen());
    if (i === undefined) return;
    c.strokeStyle = ink;
    c.lineWidth = 2;
    c.strokeRect((i % columns) * w + 1, Math.floor(i / columns) * tall + 1, w - gap - 2, tall - gap - 2);
  });
  canvas.style.height = `${height}px`;
  canvas.id = "mesh";
  canvas.tabIndex = 0;
  canvas.classList.add("mesh");
  canvas.onclick = (e) => {
    const column = Math.floor(e.offsetX / cellWidth()), id = outer.ids[Math.floor((e.offsetY * rows) / height) * columns + column];
    choose(column < columns && id !== chosen() ? id : undefined, "push");
  };
  canvas.onkeydown = (e) => {
    const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns }[e.key], at = outer.positions.get(chosen());
    if (e.key === "Escape") choose(undefined, "replace");
    if (!step) return;
    e.preventDefault();
    choose(at === undefined ? inner.ids[0] : outer.ids[clamp(at + step, 0, size - 1)], "replace");
  };
  return canvas;
}
