// The table of a module's ops, and the file and lines that each op leads to.

const OUTCOMES = ["failed", "isolated_only", "inconclusive", "not_tested", "passed"]; // worst first
const ALONE = "op-"; // starts the keys of the files of an op's own one-op program

// The lines of a file that hold one use of an op, with a note on them. Undefined if the file is not the op's.
function opSpot(op, use, key) {
  if (key.startsWith(ALONE)) return run.tests[op.test]?.spots[key.slice(ALONE.length)];
  const [, level, graph] = key.match(/^(stablehlo|ttir|ttnn)(\d+)$/) ?? [];
  return Number(graph) === op.graph ? use?.spots[level] : undefined;
}

// Its line in the module's TTIR; if the graph never got that far, in its own TTIR; else in the StableHLO.
function landing(op, use) {
  return [`ttir${op.graph}`, `${ALONE}ttir`].find((key) => opSpot(op, use, key)?.lines.length) ?? `stablehlo${op.graph}`;
}

function duration(seconds) {
  if (!seconds) return "";
  return seconds < 1 ? `${Math.max(1, Math.round(seconds * 1000))} ms` : `${seconds.toFixed(1)} s`;
}

function outcomeText(outcome, test) {
  if (outcome === "passed") return test.evidence;
  if (outcome === "failed") return test?.kind ?? "mismatch";
  return outcome === "not_tested" ? "not tested" : outcome;
}

function opRows({ name, about, types, uses, outcome, said, test, numbers, place }) {
  const link = el("a.mono", { href: href(place) }, name);
  const row = el(
    "tr.op",
    el("td", el(`i.dot.${outcome}`), link, about && el("div.soft", about)),
    el("td", el("code", { title: test?.attributes || null }, types), numbers.map((one) => el("div.soft", one))),
    el("td", uses),
    el(`td.outcome.${outcome}`, { title: run.evidence[test?.evidence] }, said ?? outcomeText(outcome, test)),
    el("td.soft", duration(test?.seconds)),
  );
  row.addEventListener("click", (event) => {
    if (event.target !== link && getSelection().isCollapsed) link.click();
  });
  const why = test?.kind && el(`tr.why.${outcome}`, el("td", { colspan: 5 }, folded(test.message, test.trace)));
  return [row, why];
}

// The table under its heading. `here` is the module's place in the address.
function opSection(here, ops, graphs) {
  const ranked = [...ops].sort((a, b) => OUTCOMES.indexOf(a.outcome) - OUTCOMES.indexOf(b.outcome));
  const opEntries = ranked.map((op) => ({
    name: op.op,
    about: [...new Set(op.uses.map((use) => use.torch_op).filter(Boolean))].join(", "),
    types: run.tests[op.test]?.types,
    uses: op.uses.length.toLocaleString("en"),
    outcome: op.outcome,
    said: run.sharded ? "not tested alone" : undefined,
    test: run.tests[op.test],
    numbers: [run.tests[op.test]?.numbers].filter(Boolean),
    place: { ...here, op: op.number, file: landing(op, op.uses[0]) },
  }));
  const graphEntries = graphs.map((graph, number) => ({
    name: `whole graph${graphs.length > 1 ? ` ${number}` : ""}`,
    about: graph.backward && "backward",
    types: run.tests[graph.test]?.types,
    outcome: graph.outcome,
    test: run.tests[graph.test],
    numbers: graph.numbers,
    place: { ...here, file: `stablehlo${number}` },
  }));
  // An op that fails explains its graph's failure, so it comes first.
  const flawed = run.sharded ? [] : opEntries.filter((entry) => entry.outcome !== "passed");
  // A graph of one op shares that op's test.
  const wholes = graphEntries.filter((whole) => whole.numbers.length || !opEntries.some((op) => op.test && op.test === whole.test));
  const entries = [...flawed, ...wholes, ...opEntries.slice(flawed.length)];
  const head = el("tr", ["Op", "Types", "Uses", "Result", "Time"].map((name) => el("th", name)));
  const about = run.sharded ? "On several chips, only whole graphs are tested." : totals(entries);
  return [el("h4", "Ops", el("span.soft", about)), el("table.ops", head, entries.map(opRows))];
}

// Counts programs, as the whole page does. One that is in several graphs has a row for each, and counts once.
function totals(entries) {
  const programs = (rows) => new Set(rows.map((entry) => entry.test ?? entry)).size;
  const tally = OUTCOMES.map((outcome) => [programs(entries.filter((entry) => entry.outcome === outcome)), outcome]);
  const parts = tally.filter(([number]) => number).map(([number, outcome]) => `${number} ${outcome.replace("_", " ")}`);
  return [count(programs(entries), "program"), ...parts].join(" · ");
}
