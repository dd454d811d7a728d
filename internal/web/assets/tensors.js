// The tensor list. Only the rows in sight exist, so its length does not matter.

const ROW = 44;

function tensorsTab(plan) {
  const groups = plan.tensors ?? [], open = new Set();
  let rows = [], at = 0;
  const sheet = h(".sheet"), detail = h(".detail"), total = h("span.note", { "aria-live": "polite" });
  const list = h(".list", { id: "tensors", role: "tree", tabindex: 0, "aria-label": "Tensors", onscroll: paint, onkeydown: key }, sheet);
  const search = h("input", {
    id: "search", type: "search", placeholder: "Search names, shardings, traits  ( / )", "aria-label": "Search tensors", value: place.q,
    oninput: refilter,
    onkeydown(e) {
      if (e.key !== "ArrowDown" && e.key !== "Enter") return;
      e.preventDefault();
      list.focus();
    },
  });
  const role = h("select", { "aria-label": "Role", onchange: refilter },
    h("option", { value: "" }, "all roles"), [...new Set(groups.map((g) => g.role))].map((r) => h("option", { selected: r === place.role }, r)));
  const typeOf = (g) => `${g.dtype}[${(plan.layouts[g.layout].shape ?? []).join(", ")}]`;
  const writerOf = (g, member) => plan.ops?.[g.writers[member]] ?? "";

  function refilter() {
    filter();
    select(0, "replace");
  }

  function filter() {
    const words = search.value.toLowerCase().split(/[\s*]+/).filter(Boolean);
    let found = 0;
    rows = groups.flatMap((group) => {
      if (role.value && group.role !== role.value) return [];
      const layout = plan.layouts[group.layout];
      group.text ??= [group.role, typeOf(group), layout.sharding, ...traits(layout).map((t) => t?.textContent ?? "")].join(" ").toLowerCase();
      // With a dot after the module, "layers.1." finds all that is in that layer, and nothing of layer 10.
      group.lower ??= group.names.map((name, i) => `${name} ${writerOf(group, i)}.`.toLowerCase());
      const rest = words.filter((word) => !group.text.includes(word));
      const members = group.lower.flatMap((name, i) => (rest.every((word) => name.includes(word)) ? [i] : []));
      found += members.length;
      if (members.length < 2) return members.map((member) => ({ group, member }));
      return [{ group, member: members[0], folded: members.length }, ...(open.has(group) ? members.map((member) => ({ group, member, child: true })) : [])];
    });
    total.textContent = `${some(found, "tensor")} in ${some(rows.length, "row")}`;
    sheet.style.height = `${rows.length * ROW}px`;
  }

  function paint() {
    const first = Math.max(0, Math.floor(list.scrollTop / ROW) - 4);
    fill(sheet, rows.slice(first, first + Math.ceil(list.clientHeight / ROW) + 8).map(({ group, member, folded, child }, k) => {
      // A group's labels span all its members, so a row for only some of them goes by its first.
      const i = first + k, isWhole = folded === group.names.length;
      const name = isWhole ? group.label : group.names[member], writer = isWhole ? group.writer : writerOf(group, member);
      return h(".row", {
        id: `row-${i}`, role: "treeitem", title: name, "aria-level": child ? 2 : 1, "aria-selected": String(i === at),
        "aria-expanded": folded && String(open.has(group)), style: { top: `${i * ROW}px` },
        onclick: (e) => (folded && (i === at || e.clientX - list.getBoundingClientRect().left < 26) ? toggle(i) : select(i, "push")),
      }, h("span", null, code(name), writer && h("span.note", null, ` ${writer}`)), h("span.note", null, folded ? `×${folded}` : ""),
      h("span.note", null, h("code.sharding", null, plan.layouts[group.layout].sharding), " ", typeOf(group)), h("span.note", null, bytes(group.shardBytes)));
    }));
    list.setAttribute("aria-activedescendant", `row-${at}`);
  }

  function toggle(i) {
    if (!open.delete(rows[i].group)) open.add(rows[i].group);
    filter();
    select(i, "replace");
  }

  function reveal() {
    list.scrollTop = clamp(list.scrollTop, (at + 1) * ROW - list.clientHeight, at * ROW);
    paint();
  }

  function showInTitle(name) {
    titleParts.detail = name && name === place.tensor ? name : "Tensors";
    showTitle();
  }

  // With an entry, the reader has made the choice, and it goes into the address.
  function select(i, entry) {
    at = clamp(i, 0, rows.length - 1);
    const name = rows[at]?.group.names[rows[at].member];
    if (entry) remember({ tensor: name, q: search.value, role: role.value }, entry);
    showInTitle(name);
    reveal();
    if (!rows.length) return fill(detail, card("No tensor matches"));
    const { group, member } = rows[at], layout = plan.layouts[group.layout];
    function chosen(rank, rankEntry) {
      remember({ tensor: name, rank }, rankEntry);
      showInTitle(name);
    }
    fill(detail,
      place.tensor && place.tensor !== name && problem("This plan has no tensor ", code(place.tensor), ". Another is shown."),
      card(code(name),
        h("p.facts", null, h("code.sharding", null, layout.sharding), code(typeOf(group)), h("span.note", null, `${group.role}, up to ${bytes(group.shardBytes)} a rank`), traits(layout)),
        writerOf(group, member) && note(`Written by ${writerOf(group, member)}`),
        layout.undrawn ? note(`No tiles are drawn: ${layout.undrawn}.`) : tilesView(plan, layout, openMesh(plan.meshes[group.meshes[member]]), chosen)),
      card(member ? "Why, for the first of its kind" : "Why", explanation(group.why, "distattrd explain")));
  }

  function key(e) {
    const row = rows[at], page = Math.floor(list.clientHeight / ROW);
    const step = { ArrowDown: 1, ArrowUp: -1, PageDown: page, PageUp: -page, Home: -Infinity, End: Infinity }[e.key];
    if (step) select(at + step, "replace");
    else if (row?.folded && ["Enter", " ", open.has(row.group) ? "ArrowLeft" : "ArrowRight"].includes(e.key)) toggle(at);
    else if (row?.child && e.key === "ArrowLeft") select(rows.findIndex((r) => r.group === row.group), "replace");
    else return;
    e.preventDefault();
  }

  // Start at the tensor in the address, or else at the largest parameter that is cut.
  const known = groups.find((g) => g.names.includes(place.tensor));
  const rowOfKnown = () => rows.findIndex((r) => r.group.names[r.member] === place.tensor);
  if (known && known.names[0] !== place.tensor) open.add(known);
  filter();
  // A search for "partial" may not find, in this version, the tensor that it found in another.
  if (known && rowOfKnown() < 0) {
    search.value = "";
    role.value = "";
    filter();
  }
  const weight = ({ group: g }) => (g.role === "parameter" && plan.layouts[g.layout].dims?.some((d) => plan.dims[d].axes) ? g.shardBytes * g.names.length : 0);
  select(known ? rowOfKnown() : rows.reduce((best, r, i) => (weight(r) > weight(rows[best]) ? i : best), 0));
  new ResizeObserver(reveal).observe(list);
  return h(".tensors", null, h("section.card.finder", null, h(".controls", null, search, role), list, total), detail);
}
