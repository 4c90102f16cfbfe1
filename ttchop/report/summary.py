"""Renders summary.md for one model."""

from collections import Counter

from ttchop.outdir import layout
from ttchop.records.module_paths import ROOT, ModulePath
from ttchop.records.run import FAILING, Analysis, Finding, ModelRun, Module
from ttchop.report import labels, undecided, workarounds
from ttchop.report.advice import advice_on
from ttchop.report.markdown import bullets, cell, code, document, fence, link, plain, table
from ttchop.report.memory import PARTS, describe, module_rows, sizes
from ttchop.report.original.unique_modules import failed_ops
from ttchop.report.sharding import COLLECTIVE_HEADINGS, collective_cells, collectives_total, describe_machine
from ttchop.report.view import View
from ttchop.runs.memory import model_memory
from ttchop.text import count, cut, one_line, some
from ttchop_cache import format_size

_LONGEST_FACT = 1000
_MOST_MODULES = 20  # in the table of memory
_MOST_COLLECTIVES = 20


def no_result(model: ModelRun) -> bytes:
    """Returns the summary of a model that has no analysis."""
    return document(
        [
            _heading(model),
            f"## Status: {labels.result(model)}",
            fence(model.error or "No result."),
            bullets(list(map(cell, undecided.budget_lines(model)))),
        ]
    )


def summary(view: View) -> bytes:
    """Returns the contents of summary.md for a model that has an analysis."""
    analysis, toolchain = view.analysis, view.analysis.toolchain
    blocks = [
        _heading(view.model),
        f"**Device:** {cell(labels.device(analysis))} | "
        f"**Modules:** {len(analysis.modules)} total, {len(analysis.units)} unique | "
        f"**Date:** {cell(labels.date(analysis))}",
        f"**Front end:** {cell(toolchain.front_end)} | **Plugin:** {cell(toolchain.plugin)} | "
        f"**Target:** {cell(toolchain.target)} | **Depth:** {analysis.options.depth}",
        f"## Status: {labels.result(view.model)}",
        labels.explain_result(view.model, analysis),
        bullets(list(map(cell, undecided.lines(view.model)))),
        f"**Machine:** {cell(describe_machine(analysis))}" if analysis.sharding else "",
        f"**Memory:** {cell(describe(memory))}" if (memory := model_memory(analysis)) else "",
        cell(workarounds.outcome(analysis)),
        _status_table(view),
        bullets([f"**Note:** {cell(note)}" for note in analysis.notes]),
    ]
    if analysis.findings:
        blocks += ["## Findings", _findings_table(view)]
    if analysis.missed:
        rows = [
            [code(one.torch_op), code(one.module), code(one.source or ""), cell(one.reason)]
            for one in analysis.missed
        ]
        blocks += ["## Untested Ops", table(["Torch op", "Module", "Source", "Reason"], rows)]
    if analysis.graph_breaks:
        rows = [[code(one.module), code(one.source or ""), cell(one.reason)] for one in analysis.graph_breaks]
        blocks += ["## Graph Breaks", table(["Module", "Source", "Reason"], rows)]
    if view.model.known:
        rows = [
            [link(known.entry.ticket), code(labels.known_pattern(known)), labels.known(known)]
            for known in view.model.known
        ]
        blocks += ["## Known Failures", table(["Ticket", "Matches", "Outcome"], rows)]
    if failed := _failed_modules(view):
        blocks += ["## Failed Modules", *failed]
    elif analysis.passed:
        blocks.append("All tested modules passed.")
    if memory and memory.use:
        largest = module_rows(analysis, memory.module, _MOST_MODULES)
        rows = [[code(row.label), cell(row.modules[0].class_name), *sizes(row.use)] for row in largest]
        blocks += ["## Memory by Module", "These are the figures of each chip." if analysis.sharding else ""]
        blocks.append(table(["Module", "Class", *PARTS.values()], rows))
    blocks += _sharding(analysis)
    if analysis.findings:
        blocks += ["## Detailed Report", *_details(view)]
    return document(blocks)


def _heading(model: ModelRun) -> str:
    return f"# {cell(model.name)} — Analysis Summary"


def _sharding(analysis: Analysis) -> list[str]:
    """Returns the sections on a sharded model's collectives, and on the weights that it leaves replicated."""
    if not analysis.sharding:
        return []
    blocks = ["## Collectives", f"In all: {cell(collectives_total(analysis))}."]
    if shown := analysis.collectives[:_MOST_COLLECTIVES]:
        rows = [[*map(code, cells[:3]), *cells[3:]] for cells in map(collective_cells, shown)]
        more = len(analysis.collectives) - len(shown)
        blocks += [table(list(COLLECTIVE_HEADINGS), rows), f"The page has {more:,} more." if more else ""]
    if rows := [[code(one.name), format_size(one.bytes)] for one in analysis.sharding.replicated]:
        blocks += ["## Largest Replicated Weights", table(["Weight", "Size on each chip"], rows)]
    return blocks


def _status_table(view: View) -> str:
    """Returns the table that counts modules by status. As in the original ttchop, passes share one row."""
    groups: dict[str, list[Module]] = {label: [] for label in labels.STATUSES.values()}
    for module in view.analysis.modules:
        status = "success" if module.status == "inherited_success" else module.status
        groups[labels.STATUSES[status]].append(module)
    rows = []
    for label, group in groups.items():
        shown = Counter(module.evidence for module in group if module.evidence)
        evidence = ", ".join(f"{name}: {n}" for name, n in shown.items())
        if inherited := sum(module.status == "inherited_success" for module in group):
            evidence += f" ({inherited} inherited)"
        if label == "Skipped":
            evidence = "not tested alone" if view.analysis.sharding else "not tested"
        if group:
            rows.append([label, str(len(group)), evidence.strip()])
    return table(["Status", "Count", "Evidence"], rows)


def _findings_table(view: View) -> str:
    rows = []
    for finding in view.analysis.findings:
        ticket = view.tickets.get(finding.id)
        fails = f"known: {link(ticket)}" if ticket else "yes" if finding.fails else "no"
        fails = "once others are worked around" if finding.behind else fails
        rows.append(
            [
                finding.kind,
                fails,
                code(labels.finding_title(finding)),
                code(finding.torch_op or ""),
                some([code(path) for path in finding.modules], 3),
                code(finding.source or ""),
                cell(finding.message, 200),
                f"[repro]({layout.repro_folder(finding)}/)",
            ]
        )
    return table(["Kind", "Fails", "Op", "Torch op", "Modules", "Source", "Error", "Reproducer"], rows)


def _title(module: Module) -> str:
    return f"{cell(module.class_name)} ({plain(module.path)})"


def _failed_modules(view: View) -> list[str]:
    """Returns the blocks for each failing unique module: its failed ops, or its failed children."""
    blocks = []
    for unit in view.analysis.units:
        module = view.modules.get(unit.occurrences[0]) if unit.occurrences else None
        if unit.status not in FAILING or module is None:
            continue
        blocks.append(f"### {_title(module)}")
        if others := unit.occurrences[1:]:
            blocks.append(f"Also at {some([plain(path) for path in others], 8)}.")
        errors = Counter((op.op_name, op.error_message) for op in failed_ops(view, unit))
        rows = [
            [code(op) + (f" ×{times}" if times > 1 else ""), cell(message, 200)]
            for (op, message), times in errors.items()
        ]
        children = [child for child in view.children.get(module.path, ()) if child.status in FAILING]
        if children and (module.container or not rows):
            blocks += ["Failed children:", bullets([_title(child) for child in children])]
        if rows and not (children and module.container):
            blocks.append(table(["Op", "Error"], rows))
    return blocks


def _details(view: View) -> list[str]:
    """Returns the blocks that describe each finding once, under the first module that owns it."""
    by_module: dict[ModulePath, list[Finding]] = {}
    for finding in view.analysis.findings:
        by_module.setdefault(next(iter(finding.modules), ROOT), []).append(finding)
    blocks = []
    for path, findings in by_module.items():
        blocks.append(f"### {_title(view.modules[path]) if path in view.modules else cell(path)}")
        for finding in findings:
            blocks.append(f"#### {plain(labels.finding_title(finding))}: {finding.kind}")
            blocks += [*describe_finding(view, finding), *_advice(view, finding)]
            folder = layout.repro_folder(finding)
            blocks.append(f"Reproducer and issue text: [{cell(folder)}]({folder}/issue.md)")
    return blocks


def _advice(view: View, finding: Finding) -> list[str]:
    advice = advice_on(finding, view.analysis, view.tickets)
    blocks = [f"**Advice:** {cell(advice.text)}"]
    if found := advice.workaround:
        file = f"[{layout.WORKAROUND_FILE}]({layout.repro_folder(finding)}/{layout.WORKAROUND_FILE})"
        said = f"{found.summary}. {found.proof} Cost: {found.cost} {found.limit}"
        blocks.append(f"**Workaround ({found.standing}),** in {file}: {cell(said)}")
    tried = workarounds.rejections(finding, view.analysis)
    return [*blocks, bullets([cell(f"Tried {what}: {why}") for what, why in tried])]


def describe_finding(view: View, finding: Finding, limit: int | None = None) -> list[str]:
    """Returns the blocks with a finding's facts, its source line and its diagnostic.

    The diagnostic is cut to `limit` characters.
    """
    facts = [
        f"{fact.name}: {(plain if fact.is_code else cell)(one_line(fact.value, _LONGEST_FACT))}"
        for fact in labels.facts(finding, view.first_test(finding))
    ]
    if finding.stage:
        facts.append(f"Got as far as: {labels.STAGES[finding.stage]}")
    if finding.modules:
        paths = some([plain(path) for path in finding.modules], 8)
        facts.append(f"In {count(len(finding.modules), 'module')}: {paths}")
    if finding.source:
        facts.append(f"Source: {plain(finding.source)}")
    blocks = [labels.KINDS[finding.kind], bullets(facts)]
    if finding.source and (snippet := view.analysis.snippets.get(finding.source)):
        lines = labels.source_lines(snippet, finding.source)
        shown = "\n".join(f"{'>' if marked else ' '}{number:5}  {line}" for number, line, marked in lines)
        blocks.append(fence(shown, "python"))
    return [*blocks, fence(cut(labels.diagnostic(finding), limit), "text")]
