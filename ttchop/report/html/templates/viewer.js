// The dialog that shows IR, logs and reproducers.

const LONGEST_LINE = 10000;
const CONTEXT = 12; // lines kept in view around the one that is pointed at

const viewer = { text: "", lines: [], marked: [], language: "text", turn: 0 };

const codeRows = new Rows(byId("code"), 20, (index) => {
  const line = viewer.lines[index];
  const shown = line.length > LONGEST_LINE ? `${line.slice(0, LONGEST_LINE)}…` : line;
  const kind = viewer.marked.includes(index + 1) ? "div.line.hit" : "div.line";
  return el(kind, el("span.number", String(index + 1)), el("code", highlight(shown, viewer.language)));
});

function languageOf(key) {
  if (/\.(py|sh|json)$/.test(key)) return "script";
  return /(log|\.md)$/.test(key) ? "text" : "ir";
}

// What the viewer offers at a place: a title, files, and the op that led here, if one did.
function contents(place, module, finding) {
  if (!module) return { title: `${finding.title}: reproducer`, tabs: finding.tabs };
  const { owner, unit, ops } = opsOf(module, module.units[place.call ?? 0]);
  const op = ops.find((one) => one.number === place.op);
  const alone = (run.tests[op?.test]?.tabs ?? []).map((tab) => ({ ...tab, key: ALONE + tab.key }));
  const title = owner === module ? module.path : `${module.path} in ${owner.path}`;
  return { title, tabs: [...(unit?.tabs ?? []), ...alone], op };
}

async function openViewer(place, module, finding) {
  const { title, tabs, op } = contents(place, module, finding);
  const current = tabs.find((tab) => tab.key === place.file) ?? tabs[0];
  if (!current) return byId("viewer").close();
  const turn = ++viewer.turn;
  const text = await fileText(current.file);
  if (turn !== viewer.turn || !route().file) return; // the reader has moved on meanwhile

  const firstAlone = tabs.find((tab) => tab.key.startsWith(ALONE));
  const links = tabs.map((tab) => [
    tab === firstAlone && el("span", "This op alone"),
    el("a", { href: href({ ...place, file: tab.key, line: null }), "aria-current": tab === current || null }, tab.label),
  ]);
  const number = op?.uses[place.use] ? place.use : 0;
  fill(byId("viewer-title"), title);
  fill(byId("tabs"), links);
  fill(byId("place"), op && aboutUse(place, op, number));
  byId("viewer").showModal();
  byId("code").focus();
  if (viewer.text !== text) {
    byId("code").scrollTo(0, 0);
    fill(byId("found"));
    Object.assign(viewer, { text, lines: printable(text).replace(/\n$/, "").split("\n") });
  }
  viewer.language = languageOf(current.key);
  mark(place.line ? [place.line] : op ? opLines(op, op.uses[number], current.key) : []);
}

function aboutUse(place, op, number) {
  const { uses } = op;
  const use = uses[number] ?? {};
  const step = (id, label, by) => {
    const to = (number + by + uses.length) % uses.length;
    const file = opLines(op, uses[to], place.file).length ? place.file : landing(op, uses[to]);
    return el("a.button", { id, href: href({ ...place, use: to, file, line: null }) }, label);
  };
  return [
    el("code", el(`i.dot.${op.outcome}`), el("b", op.op)),
    [use.torch_op, use.module, use.source].map((fact) => fact && el("code.soft", fact)),
    uses.length > 1 && el("span.actions", `Use ${number + 1} of ${uses.length}`, step("previous", "Previous", -1), step("next", "Next", 1)),
  ];
}

function mark(lines) {
  viewer.marked = lines;
  codeRows.reset(viewer.lines.length);
  const widest = viewer.lines.reduce((most, line) => Math.max(most, line.length), 0);
  const digits = Math.max(3, String(viewer.lines.length).length);
  // Most rows do not exist, so the width is set: it would jump about while scrolling.
  codeRows.inner.style.minWidth = `${Math.min(widest, LONGEST_LINE) + digits + 6}ch`;
  byId("code").style.setProperty("--digits", digits);
  if (lines[0]) codeRows.reveal(lines[0] - 1, CONTEXT);
}

// The browser's own search sees only the rows that exist. `by` is 1 or -1, or 0 while typing.
function findInFile(by) {
  const wanted = byId("find").value.toLowerCase();
  if (!wanted) return fill(byId("found"));
  const hits = viewer.lines.flatMap((line, index) => (line.toLowerCase().includes(wanted) ? [index + 1] : []));
  const from = (viewer.marked[0] ?? 0) + by;
  const hit = by < 0 ? (hits.findLast((line) => line <= from) ?? hits.at(-1)) : (hits.find((line) => line >= from) ?? hits[0]);
  fill(byId("found"), hit ? `${hits.indexOf(hit) + 1} of ${count(hits.length, "line")}` : "Not found");
  if (hit) mark([hit]);
}

// Moving about in the viewer adds no history, so one Back leaves it.
function follow(link) {
  if (link) replaceRoute(route(link.hash));
}

function stepTab(by) {
  const links = [...byId("tabs").querySelectorAll("a")];
  follow(links[links.findIndex((link) => link.hasAttribute("aria-current")) + by]);
}

function closeViewer() {
  const { module, call, finding } = route();
  replaceRoute({ module, call, finding });
}

byId("viewer").addEventListener("cancel", closeViewer);
byId("viewer").addEventListener("click", (event) => {
  const { target } = event;
  if (target.id === "viewer" || target.id === "close") closeViewer(); // the dialog itself is its backdrop
  else if (target.id === "copy") copy(target, viewer.text);
  else if (target.matches(".number")) replaceRoute({ ...route(), line: target.textContent });
  else if (target.matches("a") && !event.ctrlKey && !event.metaKey) {
    event.preventDefault();
    follow(target);
  }
});
byId("find").addEventListener("input", () => findInFile(0));
byId("find").addEventListener("keydown", (event) => event.key === "Enter" && findInFile(event.shiftKey ? -1 : 1));
