// The module tree, with its search and its status filter.

const SMALL_TREE = 40; // up to this many modules, all is unfolded at the start
const fails = (module) => module.status === "failed" || module.status === "ir_export_failed";

class Tree {
  constructor() {
    this.box = byId("tree");
    this.rows = new Rows(this.box, 28, (index) => this.draw(index));
    this.chips = [...byId("statuses").children];
    this.box.addEventListener("click", (event) => this.click(event));
    this.box.addEventListener("keydown", (event) => this.key(event));
    byId("search").addEventListener("input", () => this.filter());
    byId("search").addEventListener("keydown", (event) => {
      if (event.key !== "Enter" && event.key !== "ArrowDown") return;
      event.preventDefault();
      this.go(this.shown.find((module) => this.matches?.has(module)) ?? this.selected);
      this.box.focus();
    });
    for (const chip of this.chips) {
      chip.addEventListener("click", () => {
        chip.setAttribute("aria-pressed", chip.getAttribute("aria-pressed") !== "true");
        this.filter();
      });
    }
    this.filter();
  }

  // Sets the search's text, and drops the status filter.
  search(text) {
    byId("search").value = text;
    for (const chip of this.chips) chip.setAttribute("aria-pressed", false);
    this.filter();
  }

  filter() {
    const all = [...run.modules.values()];
    const terms = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
    const statuses = this.chips.filter((chip) => chip.matches("[aria-pressed=true]")).map((chip) => chip.dataset.status);
    const wanted = (module) =>
      (!statuses.length || statuses.includes(module.status) || (statuses.includes("failed") && fails(module))) &&
      terms.every((term) => this.searchText(module).includes(term));
    this.matches = terms.length || statuses.length ? new Set(all.filter(wanted)) : null;
    this.open = new Set([run.root]);
    for (const module of this.matches ?? all) {
      if (this.matches || all.length <= SMALL_TREE || fails(module) || module === this.selected) this.unfoldTo(module);
    }
    this.kept = this.matches && new Set([...this.matches, ...(this.matches.size ? this.open : [])]);
    fill(byId("matches"), this.matches && `${count(this.matches.size, "module")} found`);
    this.box.scrollTop = 0;
    this.list();
  }

  // What a module is found by: its path, its class, its own ops, and the ids of its findings.
  searchText(module) {
    if (!this.texts) {
      const words = new Map([...run.modules.values()].map((one) => [one.path, new Set([one.path, one.class_name])]));
      for (const unit of run.units.values()) {
        for (const path of unit.occurrences) {
          for (const op of unit.ops) {
            for (const use of op.uses) words.get(pathUnder(path, unit, use.module))?.add(op.op).add(use.torch_op);
          }
        }
      }
      for (const finding of run.findings.values()) {
        for (const path of finding.modules) words.get(path)?.add(finding.id).add(finding.title);
      }
      this.texts = new Map([...words].map(([path, found]) => [path, [...found].join(" ").toLowerCase()]));
    }
    return this.texts.get(module.path);
  }

  unfoldTo(module) {
    for (const above of ancestors(module)) this.open.add(above);
  }

  children(module) {
    return this.kept ? module.children.filter((child) => this.kept.has(child)) : module.children;
  }

  list() {
    this.shown = [];
    const todo = this.kept?.size === 0 ? [] : [run.root];
    while (todo.length) {
      const module = todo.pop();
      this.shown.push(module);
      if (this.open.has(module)) for (const child of [...this.children(module)].reverse()) todo.push(child);
    }
    this.rows.reset(this.shown.length);
    this.box.setAttribute("aria-activedescendant", `node${this.shown.indexOf(this.selected)}`);
  }

  draw(index) {
    const module = this.shown[index];
    const prefix = `${module.parent?.path}.`;
    const isCopy = module.units.length && module.units.every((unit) => unit.occurrences[0] !== module.path);
    const attributes = {
      id: `node${index}`,
      role: "treeitem",
      title: `${module.path}: ${run.statuses[module.status]}`,
      style: `--depth: ${module.depth}`,
      "aria-level": module.depth + 1,
      "aria-selected": module === this.selected,
      "aria-expanded": this.children(module).length ? this.open.has(module) : null,
    };
    return el(
      this.matches && !this.matches.has(module) ? "div.node.context" : "div.node",
      attributes,
      el("span.twist"),
      el(`i.dot.${module.status}`),
      el("span.name", module.path.startsWith(prefix) ? module.path.slice(prefix.length) : module.path),
      el("span.class", module.class_name),
      isCopy && el("span.tag", "copy"),
      module.evidence && el("span.tag.good", module.evidence),
    );
  }

  select(module) {
    this.selected = module;
    if (this.kept && !this.kept.has(module)) this.search("");
    this.unfoldTo(module);
    this.list();
    this.rows.reveal(this.shown.indexOf(module), 1);
  }

  go(module) {
    if (module) replaceRoute({ module: module.path });
  }

  toggle(module) {
    if (!this.open.delete(module)) this.open.add(module);
    this.list();
  }

  click(event) {
    const module = this.shown[event.target.closest(".node")?.id.slice("node".length)];
    if (!module) return;
    if (event.target.matches("[aria-expanded] > .twist") || module === this.selected) return this.toggle(module);
    this.open.add(module);
    this.go(module);
  }

  key(event) {
    const { selected, shown } = this;
    const at = shown.indexOf(selected);
    const [child] = this.children(selected);
    const isOpen = child && this.open.has(selected);
    const action = {
      ArrowDown: () => this.go(shown[at + 1]),
      ArrowUp: () => this.go(shown[at - 1]),
      Home: () => this.go(shown[0]),
      End: () => this.go(shown.at(-1)),
      ArrowRight: () => (isOpen ? this.go(child) : this.toggle(selected)),
      ArrowLeft: () => (isOpen ? this.toggle(selected) : this.go(selected.parent)),
      Enter: () => byId("detail").querySelector(".files a")?.click(),
    }[event.key];
    if (!action || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    action();
  }
}
