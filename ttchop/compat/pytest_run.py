"""A pytest run under `--ttchop`: its tests are a model's unique ops, judged as a build judges them."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import pytest
from msgspec.structs import replace

from ttchop.compat.harness_files import choose_files
from ttchop.compat.pytest_items import UNDECIDED_MARK, GapItem, NothingItem, OpCollector, OpItem
from ttchop.config.specs import model_spec, with_options
from ttchop.config.store import open_store
from ttchop.engine.context.session import Session
from ttchop.engine.op_list import Gap, ListedOp, OpTests
from ttchop.errors import UNDECIDED_EXIT_CODE, InputError, TtchopError
from ttchop.records.depths import DEPTHS, Evidence, skips_kernels
from ttchop.records.kinds import KINDS
from ttchop.records.options import ModelSpec
from ttchop.records.run import Origin
from ttchop.records.targets import target_info
from ttchop.records.verdict import WHOLE_GRAPH, Test
from ttchop.text import count
from ttchop_cache import StoreError
from ttchop_cache.digests import Digest


@contextmanager
def _ending_the_run() -> Iterator[None]:
    """Ends the pytest run on bad input or a fault of the machine, as neither is a verdict on an op."""
    try:
        yield
    except InputError as error:
        raise pytest.UsageError(str(error)) from None
    except (TtchopError, StoreError) as error:
        pytest.exit(f"ttchop: {error}", returncode=pytest.ExitCode.INTERNAL_ERROR)


class OpRun:
    """The pytest plugin of one run: it collects a model's ops as tests, and reports their totals."""

    def __init__(self, config: pytest.Config) -> None:
        self.flags = config.option
        self._folder = self.flags.folder or "./collected_irs"
        self._whitelist, self._blacklist = _names(self.flags.whitelist), _names(self.flags.blacklist)
        self._stack = ExitStack()
        self._files: dict[str, str] = {}  # path -> model
        self._tests: OpTests | None = None  # None if no file matches
        self._unasked: list[ListedOp] = []
        self._chosen: list[ListedOp] = []
        self.required: Evidence | None = None
        self._undecided = 0
        config.add_cleanup(self._stack.close)

    def pytest_collection(self, session: pytest.Session) -> bool:
        """Takes the place of pytest's own collection."""
        with _ending_the_run():
            self._list()
        session.items = list(
            session.genitems(
                OpCollector.from_parent(session, name="ttchop", nodeid="ttchop", make=self._items)
            )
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
        """Opens the store, lists the model's ops, and keeps those that the flags select."""
        spec = self._spec()
        if spec is None:
            return
        if folder := self.flags.failed_ops_folder:
            try:
                os.makedirs(folder, exist_ok=True)
            except OSError as error:
                raise InputError(f"cannot make the folder {folder}: {error.strerror}") from None
        store = self._stack.enter_context(open_store())
        self._stack.callback(store.maybe_gc)
        self._stack.enter_context(store.in_use())
        session = self._stack.enter_context(Session(store))
        self._store, self._folder_of_sources = store, spec.folder
        self._tests = OpTests(session, spec)
        self.required = spec.options.required_on(self._tests.target.info)
        self._chosen = [op for op in self._tests.listed.ops if self._wanted(op.program.op)]

    def _spec(self) -> ModelSpec | None:
        """Returns the model that the flags name, or None if no file matches."""
        flags = self.flags
        if flags.model_path:
            spec = model_spec(flags.model_path, flags.inputs_path)
        elif flags.inputs_path:
            raise InputError("--inputs-path needs a model: give --model-path")
        else:
            self._files = choose_files(self._folder, flags.ir_file_prefix or "")
            spec = ModelSpec(ir=tuple(self._files))
        if not target_info(flags.target or "auto").tenstorrent_code:
            raise InputError(
                f"PyTorch has no result for a lone op, so --target {flags.target} needs `ttchop build`"
            )
        for name in self._whitelist or self._blacklist:
            if name.startswith(("ttir.", "ttnn.")):
                raise InputError(
                    f"ops are chosen by their StableHLO names, such as stablehlo.add, not {name}"
                )
        if flags.compile_only and flags.depth:
            raise InputError("--compile-only is --depth compile, so give only one of them")
        changes = {
            "target": flags.target or "auto",
            "depth": "compile" if flags.compile_only else flags.depth or spec.options.depth,
        }
        same = ("require", "machine", "mesh", "parallel", "system_desc", "harness")
        changes |= {name: getattr(flags, name) for name in same}
        return replace(spec, options=with_options(spec.options, changes)) if spec.model or spec.ir else None

    def _wanted(self, name: str) -> bool:
        if name == WHOLE_GRAPH and (self._whitelist or self._blacklist):
            raise InputError(
                "a file of TTIR or a sharded graph is one test, so --whitelist and --blacklist cannot apply"
            )
        return name in self._whitelist if self._whitelist else name not in self._blacklist

    def _items(self, parent: pytest.Collector) -> Iterator[pytest.Item]:
        if self._tests is None:
            yield NothingItem.from_parent(
                parent, name="no_files", why=f"no IR file in {self._folder} matches"
            )
            return
        for number, op in enumerate(self._chosen):
            yield OpItem.from_parent(parent, op=op, number=number, run=self)
        for gap in self._tests.listed.gaps:
            # The lists name StableHLO ops, and an op on the host is none.
            if not (KINDS[gap.kind].on_host and self._whitelist):
                yield GapItem.from_parent(parent, gap=gap)

    def test(self, op: ListedOp) -> Test:
        """Returns an op's test. The first call starts every selected one, to keep all workers busy."""
        assert self._tests
        with _ending_the_run():
            waiting, self._unasked = self._unasked, []
            self._tests.start(waiting)
            return self._tests.test(op)

    def blob_text(self, blob: Digest | None) -> str:
        return (self._store.get_blob(blob) or b"").decode(errors="replace") if blob else ""

    def file_of(self, origin: Origin) -> str | None:
        return origin.source and os.path.join(self._folder_of_sources, origin.source.rpartition(":")[0])

    def model_of(self, origin: Origin) -> str:
        assert self._tests
        return self._files.get(self.file_of(origin) or "", self._tests.listed.model_class)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._undecided += report.skipped and UNDECIDED_MARK in str(report.longrepr)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._undecided and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = UNDECIDED_EXIT_CODE

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._undecided:
            terminalreporter.write_line(
                f"ttchop: UNDECIDED: {count(self._undecided, 'test')} gave too little evidence."
                " -rs says why. For an op that has some, --require lowers the demand."
            )
        if self._tests is None:
            return
        work, target = self._tests.work, self._tests.target
        depth = self._tests.spec.options.depth
        doing = "run on" if DEPTHS[depth].runs else "compiled for"
        numbers = "" if target.info.compares_numbers else ", with no numbers compared"
        numbers += (
            " and no kernels built" if skips_kernels(depth) and not target.info.executes_kernels else ""
        )
        terminalreporter.write_line(
            f"ttchop: {work.ops_tested} ops tested, {work.ops_reused} reused; "
            f"{doing} {target.name} ({target.arch}) by {target.label}{numbers}"
        )
        for note in self._tests.notes:
            terminalreporter.write_line(f"ttchop: {note}")

    @pytest.hookimpl(optionalhook=True)
    def pytest_json_modifyreport(self, json_report: dict[str, Any]) -> None:
        """Puts the run's totals into the first test. The harness has only one, so its readers look there."""
        tests = json_report.get("tests")
        if not tests or self._tests is None:
            return
        recorded = (pair for test in tests for one in test.get("user_properties", ()) for pair in one.items())
        ops = [fields for name, fields in recorded if name.startswith("OpTest model for:")]
        unread = [
            self._extraction_failure(gap) for gap in self._tests.listed.gaps if not KINDS[gap.kind].on_host
        ]
        before = {
            "total_ops_before_filtering": sum(len(op.origins) for op in self._tests.listed.ops),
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
        tests[0]["user_properties"] = [*_as_properties(before), *own, *_as_properties(after)]

    def _extraction_failure(self, gap: Gap) -> dict[str, str | None]:
        return {"model": self.model_of(gap.origin), "file": self.file_of(gap.origin), "error": gap.message}


def _names(text: str | None) -> list[str]:
    return [name.strip() for name in (text or "").split(",") if name.strip()]


def _as_properties(values: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns values as pytest-json-report writes properties: one dictionary for each."""
    return [{name: value} for name, value in values.items()]
