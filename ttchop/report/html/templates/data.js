// The run, as page_data.py packed it.

async function unpack(script) {
  const text = atob(script.textContent);
  const bytes = new Uint8Array(text.length);
  for (let n = 0; n < text.length; n++) bytes[n] = text.charCodeAt(n);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))).arrayBuffer();
}

async function loadRun() {
  const data = JSON.parse(new TextDecoder().decode(await unpack(byId("data"))));
  const units = new Map(data.units.map((unit) => [unit.id, unit]));
  const modules = new Map();
  for (const record of data.modules) {
    const parent = modules.get(record.parent) ?? data.root;
    const module = { ...record, parent, children: [], depth: parent ? parent.depth + 1 : 0 };
    module.units = (record.units ?? []).map((id) => units.get(id)).filter(Boolean);
    parent?.children.push(module);
    modules.set(module.path, module);
    data.root ??= module;
  }
  return { ...data, units, modules, findings: new Map(data.findings.map((one) => [one.id, one])) };
}

const chunks = [];

async function fileText(number) {
  const [chunk, start, end] = run.files[number];
  chunks[chunk] ??= unpack(document.querySelectorAll(".chunk")[chunk]);
  return new TextDecoder().decode(new Uint8Array(await chunks[chunk], start, end - start));
}

function* ancestors(module) {
  while ((module = module.parent)) yield module;
}

// A unit names the modules under its first occurrence. Returns the path of such a module under another one.
function pathUnder(occurrence, unit, path) {
  const [first] = unit.occurrences;
  return isWithin(path, first) ? occurrence + path.slice(first.length) : path;
}

const isWithin = (path, above) => `${path}.`.startsWith(`${above}.`);

// Where the ops of one call of a module are: in its own graphs, or in those of the nearest exported module
// above it. Each op keeps its number in that unit, and only its uses inside the module.
function opsOf(module, unit) {
  const ops = (owner, its) =>
    its.ops.map((op, number) => {
      const uses = op.uses.map((use) => ({ ...use, module: pathUnder(owner.path, its, use.module) }));
      return { ...op, number, uses };
    });
  if (unit?.graphs.length || unit?.error) return { owner: module, unit, ops: ops(module, unit) };
  for (const owner of ancestors(module)) {
    for (const outer of owner.units) {
      const found = ops(owner, outer)
        .map((op) => ({ ...op, uses: op.uses.filter((use) => isWithin(use.module, module.path)) }))
        .filter((op) => op.uses.length);
      if (found.length) return { owner, unit: outer, ops: found };
    }
  }
  return { owner: module, unit, ops: [] };
}
