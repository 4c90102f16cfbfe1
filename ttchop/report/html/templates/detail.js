// The panel beside the tree: one module, and one of its calls.

const MOST_PATHS = 8;

const moduleLink = (path) => el("a.mono", { href: href({ module: path }) }, path);

function pathList(paths) {
  const list = el("div.paths", paths.slice(0, MOST_PATHS).map(moduleLink));
  if (paths.length > MOST_PATHS) {
    const more = list.appendChild(el("button", `${(paths.length - MOST_PATHS).toLocaleString("en")} more`));
    more.addEventListener("click", () => fill(list, paths.map(moduleLink)));
  }
  return list;
}

function tensors(shapes = [], dtypes = []) {
  const described = shapes.map((shape, n) => `${shape || "scalar"} ${dtypes[n] ?? ""}`);
  return described.length && el("code", described.join(", "));
}

function findingLink(finding) {
  const badge = el(finding.fails ? "span.badge.bad" : "span.badge.warn", finding.kind);
  return el("div", badge, " ", el("a.mono", { href: href({ finding: finding.id }) }, finding.title));
}

function moduleFacts(module, unit) {
  const signature = unit?.signature ?? {};
  const parameters = Object.entries(signature.parameters ?? {}).map(([name, value]) => `${name}=${JSON.stringify(value)}`);
  const others = (unit?.occurrences ?? []).filter((path) => path !== module.path);
  const failing = module.children.filter(fails).map((child) => child.path);
  const evidence = module.units.length > 1 ? unit.evidence : module.evidence;
  const onHost = new Set(unit?.fallbacks.map((one) => `${one.torch_op} in ${pathUnder(module.path, unit, one.module)}`));
  const facts = [
    ["Evidence", evidence && [el("b", evidence), `: ${run.evidence[evidence]}`]],
    ["Note", module.note],
    ["Findings", unit?.findings.length && unit.findings.map((id) => findingLink(run.findings.get(id)))],
    ["Failed children", failing.length && pathList(failing)],
    ["On the host", onHost.size && [...onHost].map((one) => el("div.mono", one))],
    ["Inputs", tensors(signature.input_shapes, signature.input_dtypes)],
    ["Outputs", tensors(signature.output_shapes, signature.output_dtypes)],
    ["Parameters", parameters.length && el("code", parameters.join(", "))],
    ["Same as", others.length && pathList(others)],
    ["Id", unit && el("code", unit.id)],
  ];
  return el("dl.facts", facts.map(([name, value]) => value && [el("dt", name), el("dd", value)]));
}

function callLinks(module, call) {
  const links = module.units.map((unit, n) =>
    el("a.button", { href: href({ module: module.path, call: n }), "aria-current": n === call || null }, el(`i.dot.${unit.status}`), `Call ${n + 1}`),
  );
  return el("div.actions", links);
}

const detail = {
  show(module, call) {
    Object.assign(this, { module, call });
    const unit = module.units[call] ?? module.units[0];
    const here = { module: module.path, call: call || null };
    const found = opsOf(module, unit);
    const own = found.owner === module;
    const graphs = own ? (unit?.graphs ?? []) : [];
    const files = (found.unit?.tabs ?? []).map((tab) => el("a.button", { href: href({ ...here, file: tab.key }) }, tab.label));
    const badge = el(`span.badge.${module.status}`, run.statuses[module.status]);
    fill(
      byId("detail"),
      el("header", el("div.actions", el("h3", module.class_name), badge), el("code.soft", module.path)),
      module.units.length > 1 && callLinks(module, call),
      moduleFacts(module, unit),
      unit?.error && folded(`The export failed: ${unit.error_line}`, unit.error),
      !own && el("p.soft", "It was not exported itself. These are its ops in the graph of ", moduleLink(found.owner.path), "."),
      files.length && el("div.actions.files", files),
      (found.ops.length || graphs.length) && opSection(here, found.ops, graphs),
    ).scrollTop = 0;
  },
};
