// Building the page. Text only ever enters as a text node, so no name or error can become markup.

const byId = (id) => document.getElementById(id);

// The same characters that text.py removes: colours, controls, and those that reorder a line.
function printable(text) {
  return text
    .replace(/\x1b\[[0-9;?]*[ -/]*[@-~]|\r(?=\n)/g, "")
    .replace(/[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]/g, "\ufffd");
}

// el("a.button", {href}, "text", child, [children]). Attributes and children that are absent are left out.
function el(kind, ...parts) {
  const [tag, ...classes] = kind.split(".");
  const node = document.createElement(tag);
  if (classes.length) node.className = classes.join(" ");
  if (parts[0]?.constructor === Object) {
    for (const [name, value] of Object.entries(parts.shift())) if (value != null) node.setAttribute(name, value);
  }
  return fill(node, parts);
}

function fill(node, ...children) {
  node.replaceChildren();
  for (const child of children.flat(Infinity)) {
    if (child) node.append(typeof child === "string" ? printable(child) : child);
  }
  return node;
}

const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

// A trace, folded under one line of it.
function folded(line, trace) {
  return el("details", el("summary", line.length > 160 ? `${line.slice(0, 159)}…` : line), el("pre", trace));
}

async function copy(button, text) {
  button.dataset.label ??= button.textContent;
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    // A page served over plain HTTP, as CI artifacts often are, has no clipboard object.
    const area = button.parentNode.appendChild(el("textarea"));
    area.value = text;
    area.select();
    const copied = document.execCommand("copy");
    area.remove();
    if (!copied) return fill(button, "Cannot copy");
  }
  fill(button, "Copied");
  setTimeout(() => fill(button, button.dataset.label), 1500);
}

// A scrolling list of rows of one height. Only those near the window exist, so its length costs nothing.
class Rows {
  static BLOCK = 50;

  constructor(box, height, draw) {
    Object.assign(this, { box, height, draw, length: 0, inner: box.appendChild(el("div")) });
    box.addEventListener("scroll", () => this.paint());
    new ResizeObserver(() => this.paint()).observe(box);
  }

  reset(length) {
    this.length = length;
    this.range = null;
    fill(this.inner).style.cssText = `height: ${length * this.height}px`;
    this.paint();
  }

  paint() {
    const block = (pixels) => Math.floor(pixels / this.height / Rows.BLOCK);
    const first = Math.max(0, (block(this.box.scrollTop) - 1) * Rows.BLOCK);
    const end = Math.min(this.length, (block(this.box.scrollTop + this.box.clientHeight) + 2) * Rows.BLOCK);
    if (this.range === `${first}-${end}`) return;
    this.range = `${first}-${end}`;
    this.inner.style.paddingTop = `${first * this.height}px`;
    fill(this.inner, Array.from({ length: end - first }, (_, n) => this.draw(first + n)));
  }

  // Scrolls no further than it takes to show a row, with `margin` rows around it.
  reveal(index, margin = 0) {
    const { box, height } = this;
    const room = Math.min(margin * height, (box.clientHeight - height) / 2);
    const top = index * height;
    box.scrollTop = Math.min(top - room, Math.max(box.scrollTop, top + height + room - box.clientHeight));
    this.paint();
  }
}
