"""Decides whether one run shows that a failure of another is gone.

Beyond the rule of runs/evidence.py, the run must have exported the model in the same way, placed it on the
same mesh of the same machine, and judged it at least as strictly.
"""

from functools import cached_property

from ttchop.records.cause import normalize_message
from ttchop.records.depths import DEPTHS, Evidence, got_through_compiler, reaches
from ttchop.records.kinds import evidence_needed
from ttchop.records.module_paths import ROOT, ModulePath
from ttchop.records.options import Options
from ttchop.records.run import Analysis, Finding, Untested
from ttchop.records.targets import GRAPH_TIMEOUT
from ttchop.records.verdict import WHOLE_GRAPH, Test
from ttchop.runs.evidence import ModuleCoverage, Requirement
from ttchop.runs.placement import placement
from ttchop_cache.digests import Digest

_NO_CHIP = {"unknown", "cpu"}


class CrossRunCoverage:
    """Tells whether the analysis `checked` could have shown the findings of the analysis `failing`.

    `paths` maps the module paths of `failing` to those of `checked`.
    """

    def __init__(self, checked: Analysis, failing: Analysis, paths: dict[ModulePath, ModulePath]) -> None:
        self._checked, self._checked_coverage = checked, ModuleCoverage(checked)
        self._failing, self._failing_coverage = failing, ModuleCoverage(failing)
        self._paths = paths

    def why_not_covered(self, finding: Finding, owner: ModulePath, but: Finding | None = None) -> str | None:
        """Explains why the checked run could not have shown a finding, or returns None if it could have.

        `owner` is the module that has the finding, by its path in the failing run. The checked run's finding
        `but` does not count as hiding it.
        """
        path = self._paths.get(owner)
        if path is None:
            return "the module was removed"
        unexported = {self._paths.get(other) for other in self._failing_coverage.unexported_ancestors(owner)}
        for ancestor in self._checked_coverage.unexported_ancestors(path):
            # Alone, a module may pass where it failed as part of its parent's graph.
            if ancestor not in unexported:
                return f"the export of {ancestor} fails"
        required = self._requirement(finding, owner)
        return (
            self._why_placed_otherwise(required)
            or self._checked_coverage.why_not_covered(
                self._tested_through(owner, path),
                required,
                lambda found, module: found is but or self._was_there(found, module),
            )
            or self.why_built_otherwise(finding, required)
            or self._why_original_falls_short(path)
        )

    def why_built_otherwise(self, finding: Finding, required: Requirement) -> str | None:
        """Names an option, a front end or a target of the checked run that would not show the finding."""
        return (
            self._why_exported_otherwise(finding)
            or self._why_less_strict(finding, required)
            or self._why_target_falls_short(finding, required)
        )

    def _requirement(self, finding: Finding, owner: ModulePath) -> Requirement:
        """Returns what the checked run must have tested to show a finding in one of its modules."""
        ops = {finding.op, finding.torch_op}
        evidence = evidence_against(finding, self._failing)
        shown_in, only_whole = self._where_shown(finding, owner)
        return Requirement(
            evidence,
            is_op=ops.__contains__,
            names_torch_op=finding.torch_op is not None,
            whole_graph=only_whole or finding.op == WHOLE_GRAPH or (evidence is not None and ops == {None}),
            shown_in=None if shown_in == owner else self._paths.get(shown_in, ROOT),
            backward=finding.backward,
            cut_out=self._failing.options.module,
        )

    def _where_shown(self, finding: Finding, owner: ModulePath) -> tuple[ModulePath, bool]:
        """Returns the deepest module whose export showed a finding, and whether only its whole graph did.

        A lack of memory or wrong numbers may be laid to one op, in a module that passes alone.
        """
        coverage, tests = self._failing_coverage, set(finding.tests)
        for module in coverage.lineage(owner):
            units = coverage.units_of(module)
            graphs = [graph for unit in units for graph in unit.graphs]
            if finding.info.on_host:
                if any(one.torch_op == finding.torch_op for unit in units for one in unit.fallbacks):
                    return module.path, False
            elif _is_of_export(finding, self._failing):
                if module.status == "ir_export_failed":
                    return module.path, False
            elif any(use.test in tests for graph in graphs for use in graph.ops):
                return module.path, False
            elif any(graph.test in tests for graph in graphs):
                return module.path, True
        only_whole = {test.program.op for test in _tests(finding, self._failing)} == {WHOLE_GRAPH}
        return ROOT if self._failing.options.root_only else owner, only_whole

    def _was_there(self, found: Finding | Untested, module: ModulePath) -> bool:
        """Returns whether the failing run had the same in that module, and with all the same programs."""
        if isinstance(found, Untested):
            return (module, found.torch_op) in self._failing_untested
        before = self._failing_programs.get((module, _cause(found)))
        return before is not None and _programs(found, self._checked) <= before

    @cached_property
    def _failing_untested(self) -> set[tuple[ModulePath | None, str]]:
        return {(self._paths.get(call.module), call.torch_op) for call in self._failing.untested}

    @cached_property
    def _failing_programs(self) -> dict[tuple[ModulePath | None, object], set[Digest]]:
        """The programs of each finding of the failing run, by its module in the checked run and its cause."""
        found: dict[tuple[ModulePath | None, object], set[Digest]] = {}
        for finding in self._failing.findings:
            cause, programs = _cause(finding), _programs(finding, self._failing)
            found |= {(self._paths.get(module), cause): programs for module in finding.modules}
        return found

    def _tested_through(self, owner: ModulePath, path: ModulePath) -> ModulePath:
        """Returns the module of the checked run through which both runs tested the one at `path`."""
        if self._checked.front_end_info.original and self._failing.front_end_info.original:
            # The original ttchop tests only the first occurrence of each unique module.
            first = _first_occurrence(self._checked, path)
            if self._paths.get(_first_occurrence(self._failing, owner)) == first:
                return first
        return path

    def _why_placed_otherwise(self, required: Requirement) -> str | None:
        """Names the checked run's other machine, mesh or source of specs. An export knows of none of them."""
        checked, failing = placement(self._checked), placement(self._failing)
        if required.evidence is None or checked == failing:
            return None
        if checked.label != failing.label:
            return f"it was built for {checked.label}, not {failing.label}"
        return f"it was sharded by {checked.sharded_by}, not {failing.sharded_by}"

    def _why_exported_otherwise(self, finding: Finding) -> str | None:
        """Names a way of exporting that gives the checked run other graphs, unless it has these programs."""
        checked, failing = self._checked, self._failing
        if finding.backward and not checked.options.backward:
            return "the backward pass was not tested"
        programs = _programs(finding, failing)
        if programs and programs <= self._checked_programs:
            return None
        if failing.options.backward and not checked.options.backward:
            return "without --backward the forward graph differs too"
        if checked.weightless and not failing.weightless:
            return "it was built without weights, so it may have taken other branches"
        originals = checked.front_end_info.original or failing.front_end_info.original
        if checked.toolchain.front_end != failing.toolchain.front_end and not originals:
            return f"the front end was {checked.toolchain.front_end}, not {failing.toolchain.front_end}"
        return None

    @cached_property
    def _checked_programs(self) -> set[Digest]:
        return {test.program.text for test in self._checked.tests.values()}

    def _why_less_strict(self, finding: Finding, required: Requirement) -> str | None:
        """Names an option of the checked run that would have let the finding through."""
        checked, failing = self._checked, self._failing
        if finding.info.wrong_numbers and _may_be_looser(checked.options, failing.options):
            return "the tolerance is looser"
        if finding.info.hangs and _time_limit(required, checked) > _time_limit(required, failing):
            return "the time limit is longer"
        return None

    def _why_target_falls_short(self, finding: Finding, required: Requirement) -> str | None:
        """Explains why the checked run's target does not speak for the one that showed the finding."""
        checked, failing = self._checked, self._failing
        if required.evidence in (None, "export_matched"):
            return None
        chips = checked.toolchain.arch, failing.toolchain.arch
        if chips[0] != chips[1] and _NO_CHIP.isdisjoint(chips):
            return f"the chip was {chips[0]}, not {chips[1]}"
        if finding.info.lacks_memory:
            sizes = self._dram_sizes
            if not sizes[0] and any(test.verdict.too_large for test in _tests(finding, failing)):
                return "its memory was not counted"
            if all(sizes) and sizes[0] > sizes[1]:
                return "the chip has more memory"
        if reaches(required.evidence, "ran"):  # up to there, every target of a chip does the same
            if failing.target_info.executes_kernels and not checked.target_info.executes_kernels:
                return "the mock card executes no kernels"
            if failing.target_info.uses_cards and not checked.target_info.uses_cards:
                return "it failed on a card, and no card was used"
        return None

    @cached_property
    def _dram_sizes(self) -> list[int]:
        """The chip's DRAM in the checked and in the failing run, or 0 where no memory was counted."""
        return [
            next((test.verdict.memory.dram_bytes for test in side.tests.values() if test.verdict.memory), 0)
            for side in (self._checked, self._failing)
        ]

    def _why_original_falls_short(self, path: ModulePath) -> str | None:
        """Explains why the checked run shows too little, if the original ttchop made it."""
        if not self._checked.front_end_info.original:
            return None
        if not self._failing.front_end_info.original:
            return "the original ttchop can pass a module without testing all of it"
        for other in self._checked.findings:
            if other.op is None and not other.info.stops_export and path in other.modules:
                return "the test run ended without a report"
        return None


def evidence_against(finding: Finding, analysis: Analysis) -> Evidence | None:
    """Returns the least evidence that shows a finding to be gone: that of the depth which showed it."""
    if _is_of_export(finding, analysis):
        return None
    if finding.stage and not got_through_compiler(finding.stage) and not finding.info.wrong_numbers:
        return "compiled"
    depths = {test.verdict.shown_at for test in _tests(finding, analysis)}
    if finding.info.wrong_numbers or not depths or None in depths:
        return evidence_needed(finding.kind, level=finding.numbers.level if finding.numbers else "device")
    return [info.evidence for depth, info in DEPTHS.items() if depth in depths][-1]


def _is_of_export(finding: Finding, analysis: Analysis) -> bool:
    """Returns whether an export showed the finding, and not a test. Both can time out."""
    return finding.info.needs is None or (finding.op is None and not analysis.front_end_info.original)


def _tests(finding: Finding, analysis: Analysis) -> list[Test]:
    return [analysis.tests[key] for key in finding.tests if key in analysis.tests]


def _programs(finding: Finding, analysis: Analysis) -> set[Digest]:
    return {test.program.text for test in _tests(finding, analysis)}


def _cause(finding: Finding) -> object:
    return finding.kind, finding.op, finding.torch_op, finding.backward, normalize_message(finding.message)


def _time_limit(required: Requirement, analysis: Analysis) -> float:
    """Returns the seconds that a run allows for the export or the test that timed out."""
    if required.evidence is None:
        return analysis.options.export_timeout
    default = GRAPH_TIMEOUT if required.whole_graph else analysis.target_info.op_timeout
    return analysis.options.timeout or default


def _may_be_looser(checked: Options, failing: Options) -> bool:
    """Returns whether the tolerance of `checked` may accept numbers that the one of `failing` refused."""
    if checked.pcc < failing.pcc:
        return True
    if checked.max_error is None or failing.max_error is None:
        # The default depends on the dtype, so it cannot be ranked against a bound, or another dtype's.
        return (checked.max_error, checked.dtype) != (failing.max_error, failing.dtype)
    return checked.max_error > failing.max_error


def _first_occurrence(analysis: Analysis, path: ModulePath) -> ModulePath:
    return next((unit.occurrences[0] for unit in analysis.units if path in unit.occurrences), path)
