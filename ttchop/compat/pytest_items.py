"""The tests that `--ttchop` collects. They are no functions, so no fixture of a conftest.py opens a card."""

from collections.abc import Callable, Iterable
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from ttchop.engine.op_list import Gap, ListedOp
from ttchop.outdir.layout import safe_name
from ttchop.records.run import Origin
from ttchop.records.verdict import Test
from ttchop.report.optest import op_properties, op_property
from ttchop.text import some
from ttchop_cache import digest

if TYPE_CHECKING:
    from ttchop.compat.pytest_run import OpRun


class Ops(pytest.Collector):
    def __init__(self, *, make: Callable[[pytest.Collector], Iterable[pytest.Item]], **given: Any) -> None:
        super().__init__(**given)
        self._make = make

    def collect(self) -> Iterable[pytest.Item]:
        return self._make(self)


class _Item(pytest.Item):
    originalname = "test_op_by_op"  # tt-xla's conftest.py reads this of every test

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, f"test of {self.name}"  # pytest would show a bare name's dots as "::"


class OpItem(_Item):
    def __init__(self, *, op: ListedOp, number: int, run: "OpRun", **given: Any) -> None:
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
            print(self._text(test.program.text), self._text(verdict.log), sep="\n")
        if verdict.kind == "inconclusive":
            pytest.skip(f"inconclusive: {verdict.message}")
        if verdict.kind:
            self._save(test)
            places = some(list(dict.fromkeys(map(_place, self.op.origins))), 8)
            parts = [f"{verdict.kind}: {verdict.message}", f"at {places}", self._text(test.program.text)]
            pytest.fail("\n".join([*parts, verdict.trace]), pytrace=False)

    def _record(self, test: Test, started: str) -> None:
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
        if folder := self._run.flags.failed_ops_folder:
            name = f"{self._number:04}_{safe_name(test.program.op.replace('.', '_'))}.mlir"
            Path(folder, name).write_text(self._text(test.program.text), encoding="utf-8")

    def _text(self, blob: str | None) -> str:
        return (self._run.store.get_blob(blob) or b"").decode(errors="replace") if blob else ""


class GapItem(_Item):
    """What was not tested must not look like a pass."""

    def __init__(self, *, gap: Gap, **given: Any) -> None:
        label = "-".join(filter(None, [gap.origin.module, gap.origin.torch_op, gap.origin.source]))
        super().__init__(name=f"{gap.kind}[{label.replace('::', '.')}]", **given)
        self._gap = gap

    def runtest(self) -> None:
        pytest.fail(f"{self._gap.kind}: {self._gap.message}\nat {_place(self._gap.origin)}", pytrace=False)


class NothingItem(_Item):
    def __init__(self, *, why: str, **given: Any) -> None:
        super().__init__(**given)
        self._why = why

    def runtest(self) -> None:
        pytest.skip(self._why)


def _place(origin: Origin) -> str:
    return f"{origin.source} ({origin.module})" if origin.source else origin.module
