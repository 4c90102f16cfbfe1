"""The tests that `--ttchop` collects. They are no functions, so no fixture of a conftest.py opens a card."""

from argparse import Namespace
from collections.abc import Callable, Iterable
from datetime import datetime
from pathlib import Path
from typing import Any, Protocol

import pytest

from ttchop.engine.op_list import Gap, ListedOp
from ttchop.outdir.layout import safe_name
from ttchop.records.depths import Evidence
from ttchop.records.run import Origin
from ttchop.records.verdict import Test
from ttchop.report.optest import op_properties, op_property
from ttchop.text import some
from ttchop_cache import digest
from ttchop_cache.digests import Digest

# It ends the reason of a skip that keeps the run from passing. Under xdist, little else comes back of a test.
UNDECIDED_MARK = " (so the run is undecided)"


class OpSource(Protocol):
    """What an op's test needs of the pytest run."""

    flags: Namespace
    required: Evidence | None

    def test(self, op: ListedOp) -> Test:
        """Returns the op with its verdict."""

    def blob_text(self, blob: Digest | None) -> str:
        """Returns a blob as text, or "" if there is none."""

    def file_of(self, origin: Origin) -> str | None:
        """Returns the absolute path of the file that an op came from."""

    def model_of(self, origin: Origin) -> str:
        """Returns the name of the model that an op came from."""


class OpCollector(pytest.Collector):
    """The node that holds all the tests, which `make` yields."""

    def __init__(self, *, make: Callable[[pytest.Collector], Iterable[pytest.Item]], **given: Any) -> None:
        super().__init__(**given)
        self._make = make

    def collect(self) -> Iterable[pytest.Item]:
        return self._make(self)


class _Item(pytest.Item):
    """The base of our tests, which fits them into tt-xla's conftest.py."""

    originalname = "test_op_by_op"  # tt-xla's conftest.py reads this of every test

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, f"test of {self.name}"  # pytest would show a bare name's dots as "::"


class OpItem(_Item):
    """The test of one unique op."""

    def __init__(self, *, op: ListedOp, number: int, run: OpSource, **given: Any) -> None:
        program = op.program
        shapes = [str(tensor) for tensor in program.inputs[:3]]
        name = f"{program.op}[{'-'.join([*shapes, digest(repr(program).encode())[:8]])}]"
        super().__init__(name=name, **given)
        self.op = op
        self._number = number
        self._run = run

    def runtest(self) -> None:
        started = datetime.now().isoformat()
        test = self._run.test(self.op)
        verdict = test.verdict
        self._record(test, started)
        if self._run.flags.debug_print:
            print(self._run.blob_text(test.program.text), self._run.blob_text(verdict.log), sep="\n")
        if verdict.falls_short_of(self._run.required):
            why = verdict.message or f"its evidence is {verdict.evidence}"
            pytest.skip(f"{verdict.kind or 'undecided'}: {why}{UNDECIDED_MARK}")
        if verdict.info and not verdict.info.decided:
            pytest.skip(f"{verdict.kind}: {verdict.message}")
        if verdict.kind:
            self._save(test)
            blamed = self.op.lines.get(verdict.first_bad_line or 0)
            places = some(list(dict.fromkeys(map(_place, [blamed] if blamed else self.op.origins))), 8)
            parts = [
                f"{verdict.kind}: {verdict.message}",
                f"at {places}",
                self._run.blob_text(test.program.text),
            ]
            pytest.fail("\n".join([*parts, verdict.trace]), pytrace=False)

    def _record(self, test: Test, started: str) -> None:
        """Attaches the op's result to the test, as tt-xla's harness does."""
        origins = self.op.origins
        fields = op_properties(
            test,
            ", ".join(dict.fromkeys(map(self._run.model_of, origins))),
            torch_op=origins[0].torch_op,
            started=started,
            test_name=self.nodeid,
            filepath=self._run.file_of(origins[0]),
        )
        self.user_properties.append(op_property(fields))

    def _save(self, test: Test) -> None:
        """Writes a failed op's program to --failed-ops-folder, if that is given."""
        if folder := self._run.flags.failed_ops_folder:
            name = f"{self._number:04}_{safe_name(test.program.op.replace('.', '_'))}.mlir"
            Path(folder, name).write_text(self._run.blob_text(test.program.text), encoding="utf-8")


class GapItem(_Item):
    """A test that fails for a part of the model that gave no op, so that it does not look like a pass."""

    def __init__(self, *, gap: Gap, **given: Any) -> None:
        label = "-".join(filter(None, [gap.origin.module, gap.origin.torch_op, gap.origin.source]))
        super().__init__(name=f"{gap.kind}[{label.replace('::', '.')}]", **given)
        self._gap = gap

    def runtest(self) -> None:
        pytest.fail(f"{self._gap.kind}: {self._gap.message}\nat {_place(self._gap.origin)}", pytrace=False)


class NothingItem(_Item):
    """A skipped test that says why there are no others, and keeps the run from passing."""

    def __init__(self, *, why: str, **given: Any) -> None:
        super().__init__(**given)
        self._why = why

    def runtest(self) -> None:
        pytest.skip(self._why + UNDECIDED_MARK)


def _place(origin: Origin) -> str:
    return f"{origin.source} ({origin.module})" if origin.source else origin.module
