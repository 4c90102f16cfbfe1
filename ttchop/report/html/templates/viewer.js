// The dialog that shows IR, logs and reproducers.

const LONGEST_LINE = 10000;
const CONTEXT = 12; // lines kept in view around the one that is pointed at

// `match` is where Find's text is: its line, and its first and last column.
const viewer = { text: "", lines: [], marked: [], match: null, language: "text", place: {}, turn: 0 };

const codeRows = new Rows(byId("code"), 20, (index) => {
  const line = viewer.lines[index];
  const match = viewer.match?.line === index + 1 ? viewer.match : null;
  // A line that is too long is shown from its start, or else from shortly before the match.
  const from = match?.end > LONGEST_LINE ? Math.max(0, match.start - LONGEST_LINE / 2) : 0;
  const code = el("code", highlight(line.slice(from, from + LONGEST_LINE), viewer.language));
  if (match) markColumns(code, match.start - from, match.end - from);
  if (from) code.prepend("…");
  if (line.length > from + LONGEST_LINE) code.append("…");
  const kind = viewer.marked[0] === index + 1 ? ".hit" : viewer.marked.includes(index + 1) ? ".also" : "";
  return el(`div.line${kind}`, el("span.number", String(index + 1)), code);
});

function languageOf(key) {
  if (/\.(py|sh|json)$/.test(key)) return "script";
  return /(log|\.md)$/.test(key) ? "text" : "ir";
}

// What the viewer shows at an address: a title, files, the open one, the op that led here, and the lines to
// mark. Null if there are no files.
function contents(address, module, finding) {
  const shown = module ? moduleContents(address, module) : { title: `${finding.title}: reproducer`, tabs: finding.tabs };
  const { tabs, op } = shown;
  const current = address.take("file", (key) => tabs.find((tab) => tab.key === key)) ?? tabs[0];
  if (!current) return null;
  address.place.file = current.key;
  const spot = module ? op && opSpot(op, op.uses[address.place.use ?? 0], current.key) : finding.spots[current.key];
  return { ...shown, current, spot };
}

function moduleContents(address, module) {
  const { owner, unit, ops } = opsOf(module, module.units[address.place.call ?? 0]);
  const op = address.take("op", (number) => ops.find((one) => one.number === number));
  address.take("use", (number) => op?.uses[number]);
  const alone = (run.tests[op?.test]?.tabs ?? []).map((tab) => ({ ...tab, key: ALONE + tab.key }));
  const title = owner === module ? module.path : `${module.path} in ${owner.path}`;
  return { title, tabs: [...(unit?.tabs ?? []), ...alone], op };
}

async function openViewer(address, { title, tabs, current, op, spot }) {
  const { place } = address;
  const turn = ++viewer.turn;
  const text = await fileText(current.file);
  if (turn !== viewer.turn || !route().file) return; // the reader has moved on meanwhile

  const firstAlone = tabs.find((tab) => tab.key.startsWith(ALONE));
  const links = tabs.map((tab) => [
    tab === firstAlone && el("span", "This op alone"),
    el("a", { href: href({ ...place, file: tab.key, line: null }), "aria-current": tab === current || null }, tab.label),
  ]);
  fill(byId("viewer-title"), title);
  fill(byId("tabs"), links);
  fill(byId("place"), op && aboutUse(place, op, place.use ?? 0));
  byId("viewer").showModal();
  byId("code").focus();
  if (viewer.text !== text) {
    byId("code").scrollTo(0, 0);
    Object.assign(viewer, { text, lines: printable(text).replace(/\n$/, "").split("\n") });
  }
  Object.assign(viewer, { place, spot, language: languageOf(current.key) });
  address.take("line", (number) => number >= 1 && number <= viewer.lines.length);
  fill(byId("viewer-lost"), address.complaint);
  fill(byId("found"));
  if (!place.line) byId("code").scrollLeft = 0;
  mark(place.line);
}

function aboutUse(place, op, number) {
  const { uses } = op;
  const use = uses[number] ?? {};
  const step = (id, label, by) => {
    const to = (number + by + uses.length) % uses.length;
    const file = opSpot(op, uses[to], place.file) ? place.file : landing(op, uses[to]);
    return el("a.button", { id, href: href({ ...place, use: to, file, line: null }) }, label);
  };
  return [
    el("code", el(`i.dot.${op.outcome}`), el("b", op.op)),
    [use.torch_op, use.module, use.source].map((fact) => fact && el("code.soft", fact)),
    uses.length > 1 && el("span.actions", `Use ${number + 1} of ${uses.length}`, step("previous", "Previous", -1), step("next", "Next", 1)),
  ];
}

// Marks a line that the reader chose, or else those of the op or the finding, and scrolls to it.
function mark(line, match = null) {
  const lines = line ? [line] : (viewer.spot?.lines ?? []);
  Object.assign(viewer, { marked: lines, match });
  fill(byId("fate"), !line && viewer.spot?.note); // it speaks of the lines that are marked
  codeRows.reset(viewer.lines.length);
  const widest = viewer.lines.reduce((most, line) => Math.max(most, line.length), 0);
  const digits = Math.max(3, String(viewer.lines.length).length);
  // Most rows do not exist, so the width is set: it would jump about while scrolling.
  codeRows.inner.style.minWidth = `${Math.min(widest, LONGEST_LINE) + digits + 6}ch`;
  byId("code").style.setProperty("--digits", digits);
  if (lines[0]) codeRows.reveal(lines[0] - 1, CONTEXT);
}

function follow(link) {
  if (link) goToFile(route(link.hash));
}

function stepTab(by) {
  const links = [...byId("tabs").querySelectorAll("a")];
  follow(links[links.findIndex((link) => link.hasAttribute("aria-current")) + by]);
}

function closeViewer() {
  byId("viewer").close(); // at once, as a second click would take a second step back
  leaveFile();
}

byId("viewer").addEventListener("cancel", closeViewer);
byId("viewer").addEventListener("click", ({ target }) => {
  if (target.id === "viewer" || target.id === "close") closeViewer(); // the dialog itself is its backdrop
  else if (target.id === "copy") copy(target, viewer.text);
  else if (target.matches(".number")) replaceRoute({ ...viewer.place, line: target.textContent });
});
