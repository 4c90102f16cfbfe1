"""Writes a run as JUnit XML: a test suite for each model, and a test case for each of its modules."""

import re
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from ttchop.records.depths import Evidence, reaches
from ttchop.records.module_paths import ROOT, is_within
from ttchop.records.run import FAILING, Analysis, Finding, ModelRun, Module, Run
from ttchop.report import labels, undecided
from ttchop.report.sharding import collectives_total, describe_machine
from ttchop.text import one_line, printable, some

# The characters that `printable` lets through and XML 1.0 cannot hold.
_NOT_XML = re.compile("[\ud800-\udfff\ufffe\uffff]")
_LONGEST_TRACE = 8000


def junit_xml(run: Run) -> bytes:
    """Returns a run as JUnit XML.

    Each failure counts once, at the module that owns it. What was not tested is never a pass.
    """
    root = _element(None, "testsuites", name=f"ttchop {run.id}")
    for model in run.models:
        seconds = f"{sum(model.seconds.values()):.3f}"
        suite = _element(root, "testsuite", name=model.name, timestamp=run.created[:19], time=seconds)
        if model.analysis:
            _add_results(suite, model, model.analysis)
        else:
            _add_error(_add_case(suite, model, ROOT), model)
        _set_counts(suite)
    _set_counts(root)
    indent(root)
    data: bytes = tostring(root, encoding="utf-8", xml_declaration=True)
    return data + b"\n"


def _add_results(suite: Element, model: ModelRun, analysis: Analysis) -> None:
    """Adds a model's toolchain, its modules and its outdated known failures to its test suite."""
    toolchain = analysis.toolchain
    properties = _element(suite, "properties")
    for name in ("target", "arch", "front_end", "plugin"):
        _element(properties, "property", name=name, value=getattr(toolchain, name))
    if analysis.sharding:
        _element(properties, "property", name="machine", value=describe_machine(analysis))
        _element(properties, "property", name="collectives", value=collectives_total(analysis))
    _element(properties, "property", name="result", value=labels.result(model))
    _element(properties, "property", name="evidence", value=analysis.evidence or "none")
    for note in analysis.notes:
        _element(properties, "property", name="note", value=note)
    owned: dict[str, list[Finding]] = {}
    paths = {module.path for module in analysis.modules}
    for finding in analysis.findings:
        for path in [path for path in finding.modules if path in paths] or [ROOT]:
            owned.setdefault(path, []).append(finding)
    failing = [path for path, found in owned.items() if any(finding.fails for finding in found)]
    tickets = model.tickets
    for module in analysis.modules:
        case = _add_case(suite, model, module.path)
        _add_outcome(case, module, owned.get(module.path, []), failing, tickets, analysis.required)
    if model.error or model.undecided:
        _add_error(_add_case(suite, model, "(all of the model)"), model)
    elif not analysis.finished:
        _element(
            _add_case(suite, model, "(all of the model)"), "skipped", message=labels.unfinished(analysis)
        )
    for known in model.known:
        if labels.needs_review(known):
            case = _add_case(suite, model, f"(known failure) {labels.known_pattern(known)}")
            _element(case, "skipped", message=f"{known.entry.ticket} {labels.known(known)}")


def _add_error(case: Element, model: ModelRun) -> None:
    """Adds a model's error, or why it is undecided. To skip that would leave a CI job green."""
    if model.undecided:
        message = one_line(f"undecided: {' '.join(undecided.reasons(model))}", 500)
        _element(case, "error", "\n".join(undecided.lines(model)), type="undecided", message=message)
    else:
        _element(case, "error", model.error or "", message=one_line(model.error or "", 500))


def _add_outcome(
    case: Element,
    module: Module,
    found: list[Finding],
    failing: list[str],
    excused: dict[str, str],
    required: Evidence | None,
) -> None:
    """Adds a module's outcome to its test case.

    `found` are the findings that it owns, `failing` the paths of all modules that own a failure, and
    `excused` the tickets by finding id.
    """
    failures = [finding for finding in found if finding.fails]
    blocking = [finding for finding in failures if finding.id not in excused]
    if blocking:
        message = one_line(f"{labels.finding_title(blocking[0])}: {blocking[0].message}", 500)
        _element(case, "failure", _describe(blocking), type=blocking[0].kind, message=message)
    elif failures:
        links = ", ".join(dict.fromkeys(excused[finding.id] for finding in failures))
        _element(case, "skipped", _describe(failures), message=f"known failure: {links}")
    elif module.status in FAILING:
        below = [path for path in failing if is_within(path, module.path)]
        _element(case, "skipped", message=f"blocked by {some(below, 3) or 'another module'}")
    elif module.status == "skipped":
        _element(case, "skipped", message=module.note or "not tested")
    elif not reaches(module.evidence, required):
        message = f"undecided: the evidence is {module.evidence}, and a pass needs {required}"
        _element(case, "skipped", _describe(found), message=message)
    else:
        evidence = f"evidence: {module.evidence or 'none'}"
        _element(case, "system-out", "\n\n".join(filter(None, [evidence, _describe(found)])))


def _describe(findings: list[Finding]) -> str:
    blocks = []
    for finding in findings:
        head = f"{finding.kind}: {labels.finding_title(finding)}"
        place = " at ".join(filter(None, [finding.torch_op, finding.source]))
        met = finding.shardings and f"shardings: {labels.shardings(finding)}"
        lines = [head, place, met or "", finding.message, finding.trace[:_LONGEST_TRACE]]
        blocks.append("\n".join(filter(None, lines)))
    return "\n\n".join(blocks)


def _add_case(suite: Element, model: ModelRun, name: str) -> Element:
    return _element(suite, "testcase", classname=model.name, name=name, time="0")


def _set_counts(element: Element) -> None:
    """Sets the totals of an element from the test cases under it."""
    counted = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}
    for name, tag in counted.items():
        element.set(name, str(sum(1 for _ in element.iter(tag))))


def _element(parent: Element | None, tag: str, text: str = "", **attributes: str) -> Element:
    """Adds an element to `parent` and returns it, with its text and attributes made valid for XML."""
    safe = {name: _xml(value) for name, value in attributes.items()}
    element = Element(tag, safe) if parent is None else SubElement(parent, tag, safe)
    element.text = _xml(text) or None
    return element


def _xml(text: str) -> str:
    return _NOT_XML.sub("\ufffd", printable(text))
