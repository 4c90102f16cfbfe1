"""Looks for a workaround for each failure of a model.

1. Failures for which a method is written go first. Each candidate is compared with the original in PyTorch,
   and then the model is analysed with it and with all that were kept before.
2. A candidate is kept if the failure is gone and it does no harm. One that leaves a doubt of its own is kept
   only if no later one does better.
3. A failure that shows only now was hidden behind the others, and gets its turn too.
4. At the end, each workaround is judged on the last analysis, which has them all. If that leaves a doubt, or
   has a later one that may have taken its place, its own trial judges it.

None of this changes the model's own findings or statuses.
"""

from dataclasses import dataclass

from msgspec.structs import replace

from ttchop.engine.caches.faults import stops_every_test
from ttchop.engine.context.session import Session
from ttchop.engine.context.settings import OutOfTimeError
from ttchop.engine.context.state import BuildState
from ttchop.engine.workarounds.judge import Judge
from ttchop.engine.workarounds.trials import ModelEditedError, Trials
from ttchop.errors import InputError, ToolError
from ttchop.records.options import ModelSpec
from ttchop.records.run import INTERRUPTED, OUT_OF_TIME, PASSING, Analysis, Finding, WorkaroundSearch
from ttchop.records.workaround import Candidate, Equality, Rejection, Workaround
from ttchop.text import one_line
from ttchop.workarounds.candidates import candidates, particular_candidates
from ttchop.workarounds.methods import METHODS, summary_of
from ttchop.workarounds.source import source_digest, source_of

_LONGEST_REASON = 300
_NO_VALUES = Equality(why_not="the model has no weights, so there are no values to compare")


@dataclass(frozen=True)
class _Kept:
    """A candidate with which a failure is gone, and the trial that showed it."""

    candidate: Candidate
    equality: Equality
    trial: Analysis


def search_workarounds(
    session: Session, spec: ModelSpec, state: BuildState, analysis: Analysis, seconds: float
) -> WorkaroundSearch:
    """Returns what `seconds` of trials find for the failures of `analysis`, which is that of `spec`."""
    search, stopped = _Search(session, Trials(session, spec, state), analysis), ""
    try:
        with session.limited_to(seconds):
            search.run()
    except KeyboardInterrupt:
        session.interrupt()
        stopped = INTERRUPTED
    except OutOfTimeError:
        stopped = INTERRUPTED if session.interrupted else OUT_OF_TIME
    except ModelEditedError:
        stopped = "the model's files changed"
    except ToolError as error:
        stopped = f"this machine failed during a trial: {one_line(str(error), _LONGEST_REASON)}"
    return search.result(stopped)


class _Search:
    """The state of one search. Each step leaves it whole, so that it can be cut short at any trial."""

    def __init__(self, session: Session, trials: Trials, analysis: Analysis) -> None:
        self._session = session
        self._trials = trials
        self._first = self._latest = analysis
        self._applied: list[Candidate] = []
        # By finding id: the finding with the analysis that first had it, and what became of it.
        self._seen = {one.id: (one, analysis) for one in analysis.findings}
        self._kept: dict[str, _Kept] = {}
        self._rejected: dict[str, list[Rejection]] = {}

    def run(self) -> None:
        while waiting := [one for one in self._latest.findings if one.fails and one.id not in self._rejected]:
            finding = max(waiting, key=lambda one: any(particular_candidates(one, self._latest)))
            self._rejected[finding.id] = []
            if kept := self._best_candidate(finding):
                self._keep(kept, finding)

    def _best_candidate(self, finding: Finding) -> _Kept | None:
        """Applies rules 1 and 2."""
        doubtful = None
        for candidate in candidates(finding, self._latest):
            if candidate in self._applied or source_of(candidate) is None:
                continue
            self._session.listener.stage(f"trying {summary_of(candidate)}")
            judge = Judge(finding, self._latest, candidate)
            outcome = self._try(candidate, judge)
            if isinstance(outcome, str):
                self._rejected[finding.id].append(Rejection(candidate, one_line(outcome, _LONGEST_REASON)))
            elif judge.own_doubt(outcome.trial) or (
                judge.not_compared(outcome.equality) and not self._latest.weightless
            ):
                doubtful = doubtful or outcome
            else:
                return outcome
        return doubtful

    def _try(self, candidate: Candidate, judge: Judge) -> _Kept | str:
        """Returns a candidate with its trial, or else why it is of no use."""
        applied = [*self._applied, candidate]
        try:
            if METHODS[candidate.method].changes == "the compiler":
                equality = Equality()
            else:
                equality = _NO_VALUES if self._latest.weightless else self._trials.equality(applied)
            if not equality.usable:
                return equality.why_not
            if equality.comparison and not equality.comparison.passed:
                return f"it is not equal in PyTorch: {equality.comparison.detail}"
            trial = self._trials.analysis(applied)
        except InputError as error:  # the model has loaded without it
            return str(error).splitlines()[-1]
        except ToolError as error:
            if stops_every_test(error):
                raise
            return f"it could not be tried: {error}"
        if any(
            trial.provenance.files.get(name, was) != was for name, was in self._first.provenance.files.items()
        ):
            raise ModelEditedError
        return judge.harm(trial) or _Kept(candidate, equality, trial)

    def _keep(self, kept: _Kept, finding: Finding) -> None:
        """Applies a candidate from now on, and credits it with each failure that it has mended."""
        left = {one.id for one in kept.trial.findings if one.fails}
        for gone in (one for one in self._latest.findings if one.fails and one.id not in left):
            # Another failure may only be hidden now.
            same_call = gone.origins == finding.origins
            if same_call or not Judge(gone, self._latest, kept.candidate).doubt(kept.trial):
                self._kept[gone.id] = kept
        self._applied.append(kept.candidate)
        self._latest = kept.trial
        for one in kept.trial.findings:
            if one.fails:
                self._seen.setdefault(one.id, (replace(one, behind=tuple(self._kept)), kept.trial))

    def result(self, stopped: str) -> WorkaroundSearch:
        hidden = [(finding, analysis) for finding, analysis in self._seen.values() if finding.behind]
        last = replace(self._latest, options=self._first.options) if self._applied else None  # for --require
        return WorkaroundSearch(
            found={name: self._judged(name, kept) for name, kept in self._kept.items()},
            rejected={name: tuple(all_tried) for name, all_tried in self._rejected.items()},
            hidden=tuple(finding for finding, _ in hidden),
            tests={
                key: analysis.tests[key]
                for finding, analysis in hidden
                for key in filter(None, [*finding.tests, finding.shrunk])
            },
            snippets={
                finding.source: analysis.snippets[finding.source]
                for finding, analysis in hidden
                if finding.source in analysis.snippets
            },
            failures_left=sum(one.fails for one in self._latest.findings),
            evidence=last.evidence if last and last.passed else None,
            stopped=stopped,
        )

    def _judged(self, name: str, kept: _Kept) -> Workaround:
        """Applies rule 4."""
        finding, before = self._seen[name]
        judge = Judge(finding, before, kept.candidate)
        later = self._applied[self._applied.index(kept.candidate) + 1 :]
        replaced = any(
            (one.op or one.method) == (kept.candidate.op or kept.candidate.method) for one in later
        )
        own = replaced or (judge.doubt(self._latest) and not judge.doubt(kept.trial))
        trial = kept.trial if own else self._latest
        doubt = judge.not_compared(kept.equality) or judge.doubt(trial) or ""
        return Workaround(
            candidate=kept.candidate,
            code=source_digest(kept.candidate),
            comparison=kept.equality.comparison,
            doubt=one_line(doubt, _LONGEST_REASON),
            evidence=None if doubt else judge.evidence(trial),
            ops_alone=any(one.path in finding.modules and one.status not in PASSING for one in trial.modules),
            others=len(self._applied) - 1 - (len(later) if own else 0),
            before=judge.cost(before),
            after=judge.cost(trial),
        )
