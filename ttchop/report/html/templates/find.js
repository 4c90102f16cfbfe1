// The viewer's search. The browser's own sees only the rows that exist.

// `by` is 1 or -1, or 0 while typing.
function findInFile(by) {
  const text = byId("find").value;
  const wanted = new RegExp(text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "i");
  const hits = text ? viewer.lines.flatMap((line, index) => (wanted.test(line) ? [index + 1] : [])) : [];
  const from = (viewer.marked[0] ?? 0) + by;
  const hit = by < 0 ? (hits.findLast((line) => line <= from) ?? hits.at(-1)) : (hits.find((line) => line >= from) ?? hits[0]);
  fill(byId("found"), hit ? `${hits.indexOf(hit) + 1} of ${count(hits.length, "line")}` : text && "Not found");
  if (!hit) return mark(viewer.place.line);
  const start = viewer.lines[hit - 1].search(wanted);
  mark(hit, { line: hit, start, end: start + text.length });
  scrollToMatch();
  viewer.place.line = hit;
  setAddress(viewer.place);
  fill(byId("viewer-lost"));
}

// Scrolls sideways to the match, unless it shows with the start of its line.
function scrollToMatch() {
  const box = byId("code");
  const [first, ...rest] = [...box.querySelectorAll("mark")].map((one) => one.getBoundingClientRect());
  const origin = box.getBoundingClientRect().left - box.scrollLeft;
  const fitsUnscrolled = (rest.at(-1) ?? first).right - origin <= box.clientWidth;
  box.scrollLeft = fitsUnscrolled ? 0 : first.left - origin - box.clientWidth / 3;
}

// Wraps some columns of a highlighted line in <mark>, one for each colour that they touch.
function markColumns(code, start, end) {
  const walker = document.createTreeWalker(code, NodeFilter.SHOW_TEXT);
  const nodes = [];
  while (walker.nextNode()) nodes.push(walker.currentNode);
  let column = 0;
  for (const node of nodes) {
    const [from, to] = [Math.max(0, start - column), Math.min(node.length, end - column)];
    column += node.length;
    if (from >= to) continue;
    const range = new Range();
    range.setStart(node, from);
    range.setEnd(node, to);
    range.surroundContents(el("mark"));
  }
}

byId("find").addEventListener("input", () => findInFile(0));
byId("find").addEventListener("keydown", (event) => event.key === "Enter" && findInFile(event.shiftKey ? -1 : 1));
