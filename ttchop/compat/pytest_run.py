"""A pytest run under `--ttchop`: its tests are a model's unique ops, judged as a build judges them."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import pytest
from msgspec.structs import replace

from ttchop.compat.harness_files import choose_files
from ttchop.compat.pytest_items import GapItem, NothingItem, OpItem, Ops
from ttchop.config.specs import model_spec, with_options
from ttchop.config.store import open_store
from ttchop.engine.model import check_spec, folder_of
from ttchop.engine.op_list import Gap, ListedOp, OpList, list_ops
from ttchop.engine.session import Session
from ttchop.engine.state import BuildState
from ttchop.engine.verdict_cache import VerdictCache
from ttchop.errors import InputError, TtchopError
from ttchop.records.options import ModelSpec
from ttchop.records.run import Origin
from ttchop.records.verdict import WHOLE_GRAPH, Test
from ttchop.targets.resolve import resolve
from ttchop_cache import StoreError


@contextmanager
def _ending_the_run() -> Iterator[None]:
    """Bad input and a fault of the machine are no verdict on an op, so neither fails a test."""
    try:
        yield
    except InputError as error:
        raise pytest.UsageError(str(error)) from None
    except (TtchopError, StoreError) as error:
        pytest.exit(f"ttchop: {error}", returncode=pytest.ExitCode.INTERNAL_ERROR)


class OpRun:
    def __init__(self, config: pytest.Config) -> None:
        self.flags = config.option
        self._folder = self.flags.folder or "./collected_irs"
        self._whitelist, self._blacklist = _names(self.flags.whitelist), _names(self.flags.blacklist)
        self._stack = ExitStack()
        self._account = BuildState()
        self._files: dict[str, str] = {}  # path -> model
        self._listing: OpList | None = None
        self._unasked: list[ListedOp] = []
        self._chosen: list[ListedOp] = []
        config.add_cleanup(self._stack.close)

    def pytest_collection(self, session: pytest.Session) -> bool:
        with _ending_the_run():
            self._list()
        session.items = list(
            session.genitems(Ops.from_parent(session, name="ttchop", nodeid="ttchop", make=self._items))
        )
        session.config.hook.pytest_collection_modifyitems(
            session=session, config=session.config, items=session.items
        )
        session.config.hook.pytest_collection_finish(session=session)
        session.testscollected = len(session.items)
        if not hasattr(session.config, "workerinput"):  # a worker of xdist runs only some of them
            self._unasked = [item.op for item in session.items if isinstance(item, OpItem)]
        return True

    def _list(self) -> None:
        spec = self._spec()
        if spec is None:
            return
        check_spec(spec, self._account)
        if folder := self.flags.failed_ops_folder:
            try:
                os.makedirs(folder, exist_ok=True)
            except OSError as error:
                raise InputError(f"cannot make the folder {folder}: {error.strerror}") from None
        self.store = store = self._stack.enter_context(open_store())
        self._stack.callback(store.maybe_gc)
        self._stack.enter_context(store.in_use())
        session = self._stack.enter_context(Session(store))
        self._spec_folder, self._depth = folder_of(spec), spec.options.depth
        self._target = resolve(spec.options, store)
        self._tester = VerdictCache(session, self._target, spec.options, self._account)
        self._listing = list_ops(session, spec, self._target)
        self._chosen = [op for op in self._listing.ops if self._wanted(op.program.op)]

    def _spec(self) -> ModelSpec | None:
        """None if no file matches."""
        flags = self.flags
        if flags.model_path:
            spec = model_spec(flags.model_path, flags.inputs_path)
        elif flags.inputs_path:
            raise InputError("--inputs-path needs a model: give --model-path")
        else:
            self._files = choose_files(self._folder, flags.ir_file_prefix or "")
            spec = ModelSpec(ir=tuple(self._files))
        if flags.target == "cpu":
            raise InputError("PyTorch has no result for a lone op, so --target cpu needs `ttchop build`")
        for name in self._whitelist or self._blacklist:
            if name.startswith(("ttir.", "ttnn.")):
                raise InputError(
                    f"ops are chosen by their StableHLO names, such as stablehlo.add, not {name}"
                )
        changes = {
            "target": flags.target or "auto",
            "depth": "compile" if flags.compile_only else "run",
            "system_desc": flags.system_desc,
            "harness": flags.harness,
        }
        return replace(spec, options=with_options(spec.options, changes)) if spec.model or spec.ir else None

    def _wanted(self, name: str) -> bool:
        if name == WHOLE_GRAPH and (self._whitelist or self._blacklist):
            raise InputError("a file of TTIR is one test, so --whitelist and --blacklist cannot apply")
        return name in self._whitelist if self._whitelist else name not in self._blacklist

    def _items(self, parent: pytest.Collector) -> Iterator[pytest.Item]:
        if self._listing is None:
            yield NothingItem.from_parent(
                parent, name="no_files", why=f"no IR file in {self._folder} matches"
            )
            return
        for number, op in enumerate(self._chosen):
            yield OpItem.from_parent(parent, op=op, number=number, run=self)
        for gap in self._listing.gaps:
            # The lists name StableHLO ops, and an op on the host is none.
            if not (gap.kind == "cpu_fallback" and self._whitelist):
                yield GapItem.from_parent(parent, gap=gap)

    def test(self, op: ListedOp) -> Test:
        """The first call starts every selected test, so that all the workers have something to do."""
        with _ending_the_run():
            waiting, self._unasked = self._unasked, []
            for other in waiting:
                self._tester.ask(other.program, self._depth)
            key = self._tester.ask(op.program, self._depth)
            self._tester.verdict(key)
        return self._tester.tests[key]

    def file_of(self, origin: Origin) -> str | None:
        return origin.source and os.path.join(self._spec_folder, origin.source.rpartition(":")[0])

    def model_of(self, origin: Origin) -> str:
        assert self._listing
        return self._files.get(self.file_of(origin) or "", self._listing.model_class)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._listing is None:
            return
        work, target = self._account.work, self._target
        doing = "compiled for" if self._depth == "compile" else "run on"
        numbers = "" if target.info.compares_numbers else ", with no numbers compared"
        terminalreporter.write_line(
            f"ttchop: {work.ops_tested} ops tested, {work.ops_reused} reused; "
            f"{doing} {target.name} ({target.arch}) by {target.label}{numbers}"
        )
        for note in self._listing.notes:
            terminalreporter.write_line(f"ttchop: {note}")

    @pytest.hookimpl(optionalhook=True)
    def pytest_json_modifyreport(self, json_report: dict[str, Any]) -> None:
        """The harness has a single test, so its readers look for the run's totals in the first."""
        tests = json_report.get("tests")
        if not tests or self._listing is None:
            return
        recorded = (pair for test in tests for one in test.get("user_properties", ()) for pair in one.items())
        ops = [fields for name, fields in recorded if name.startswith("OpTest model for:")]
        unread = [self._failure(gap) for gap in self._listing.gaps if gap.kind != "cpu_fallback"]
        before = {
            "total_ops_before_filtering": sum(len(op.origins) for op in self._listing.ops),
            "total_ops_after_filtering": len(self._chosen),
            "extraction_failures": len(unread),
            **({"extraction_failure_details": unread} if unread else {}),
            "ir_folder": str(Path(self._folder)) if self._files else None,
            "ir_file_prefix": self.flags.ir_file_prefix or None,
            "compile_only": self.flags.compile_only,
            "whitelist": self._whitelist or None,
            "blacklist": self._blacklist or None,
            "failed_ops_folder": self.flags.failed_ops_folder or None,
        }
        after = {
            "successful_operations": sum(op["success"] == "True" for op in ops),
            "failed_operations": sum(op["success"] == op["skipped"] == "False" for op in ops),
        }
        own = tests[0].get("user_properties", [])
        tests[0]["user_properties"] = [*_singly(before), *own, *_singly(after)]

    def _failure(self, gap: Gap) -> dict[str, str | None]:
        return {"model": self.model_of(gap.origin), "file": self.file_of(gap.origin), "error": gap.message}


def _names(text: str | None) -> list[str]:
    return [name.strip() for name in (text or "").split(",") if name.strip()]


def _singly(values: dict[str, Any]) -> list[dict[str, Any]]:
    return [{name: value} for name, value in values.items()]
