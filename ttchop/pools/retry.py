"""One place where programs are tested, one at a time. It decides when a failure must be repeated to count."""

from collections.abc import Mapping

from msgspec.structs import replace

from ttchop.errors import InputError, ToolError
from ttchop.pools.card_lock import CardLock
from ttchop.records.depths import Depth
from ttchop.records.job import Job, Result
from ttchop.records.verdict import WHOLE_GRAPH, Verdict
from ttchop.targets.runner import CANARY, MachineFaultError, Runner
from ttchop_cache import digest

# What an earlier job left behind can cause these, so they count only if a fresh worker repeats them.
_DOUBTFUL = ("crash", "out_of_memory")
_AT_RUN_TIME = ("runtime_error", "out_of_memory", "mismatch")


class Station:
    def __init__(self, tester: Runner, environ: Mapping[str, str], lock: CardLock | None) -> None:
        self.tester = tester
        self.environ = environ  # what sets it apart from the other stations
        self.lock = lock
        self._sound_options: list[dict[str, str]] = [{}]
        self._sound_at: set[Depth] = {"compile", "run"} if lock else set()  # a card has checks of its own

    def test(self, job: Job) -> Result:
        """Raises ToolError if the machine fails twice."""
        self._check_options(job.compile_options)
        used = self.tester.used
        result = self._try_twice(job)
        first = result.verdict.kind
        if first in _DOUBTFUL or (first == "runtime_error" and used):
            result = self._try_twice(job)
            if result.verdict.kind in _DOUBTFUL and result.verdict.kind != first:
                result = replace(result, reusable=False)
        self._check_toolchain(result.verdict)
        wants_script = result.verdict.kind in _AT_RUN_TIME and job.program.op != WHOLE_GRAPH
        if wants_script and (script := self.tester.script(job)):
            verdict = replace(result.verdict, script=digest(script))
            result = replace(result, verdict=verdict, blobs=result.blobs | {digest(script): script})
        return result

    def _try_twice(self, job: Job) -> Result:
        try:
            return self.tester.attempt(job)
        except MachineFaultError:
            return self.tester.attempt(job)

    def _check_toolchain(self, verdict: Verdict) -> None:
        """A toolchain that fails every program, as with a descriptor of another release, has judged none."""
        depth: Depth = "run" if verdict.stage == "compiled" else "compile"
        if verdict.kind in ("unsupported", "runtime_error", "crash") and depth not in self._sound_at:
            canary = self._try_twice(replace(CANARY, depth=depth)).verdict
            if canary.kind:
                raise ToolError(f"the toolchain cannot even {depth} an addition: {canary.message}")
            self._sound_at.add(depth)

    def _check_options(self, options: dict[str, str]) -> None:
        """The plugin aborts on an option that it cannot read, which must not be laid to each op in turn."""
        if options not in self._sound_options:
            verdict = self._try_twice(replace(CANARY, depth="compile", compile_options=options)).verdict
            if verdict.kind:
                self._check_toolchain(verdict)
                raise InputError(f"the plugin cannot compile with these compile options: {verdict.message}")
            self._sound_options.append(options)
