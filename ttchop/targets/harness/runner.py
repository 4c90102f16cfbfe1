"""Tries jobs through tt-xla's own op_by_op_test.py: one run of pytest for each."""

import os
import shutil
import signal
import sys
import time
from pathlib import Path

from msgspec.structs import replace

from ttchop.errors import ToolError
from ttchop.ir.text import first_op, without_markers
from ttchop.records.depths import DEPTHS, skips_kernels
from ttchop.records.job import Job, Result
from ttchop.records.verdict import Verdict
from ttchop.targets.diagnose import CHIP_IN_USE, machine_fault, plain
from ttchop.targets.harness import checkout
from ttchop.targets.harness.messages import Command
from ttchop.targets.harness.report import read_outcomes, verdict_of
from ttchop.targets.runner import LONGEST_LOG, MachineFaultError, RunnerSetup
from ttchop.workers.process import WorkerDiedError, describe_exit, tail
from ttchop_cache import digest

_QUERY_TIMEOUT = 300.0


class HarnessRunner:
    """The Runner of the harness."""

    jobs_in_worker = 0  # each job has a process of its own

    def __init__(self, setup: RunnerSetup) -> None:
        assert setup.target.harness
        self._server = setup.servers.first
        self._checkout = setup.target.harness
        self._descriptor = setup.target.system_desc
        self._home = setup.folder
        self._folder = setup.folder / "run"  # the harness writes files of fixed names where it runs
        self._log = setup.folder / "output.log"
        environ = {**setup.server_environ, **setup.slot_environ}
        self._environ = environ | checkout.environment(self._checkout, environ)
        self._environ.pop("PYTEST_ADDOPTS", None)  # it is for the user's own pytest, and is in no key

    def prepare(self, job: Job) -> None:
        """Has `ttrt` save the card's system descriptor, unless there is one already."""
        self._home.mkdir(parents=True, exist_ok=True)
        if self._descriptor is None:
            path = os.pathsep.join([self._environ["PATH"], os.path.dirname(sys.executable)])
            advice = "Give a descriptor with --system-desc."
            if not (ttrt := shutil.which("ttrt", path=path)):
                raise ToolError(f"the harness needs a system descriptor, and ttrt is not installed. {advice}")
            code = self._run([ttrt, "query", "--save-artifacts"], self._home, _QUERY_TIMEOUT)
            saved = self._home / checkout.SAVED_DESCRIPTOR
            if code != 0 or not saved.is_file():
                raise MachineFaultError(f"`ttrt query` saved no descriptor. {advice}\n{tail(self._output())}")
            self._descriptor = str(saved)

    def attempt(self, job: Job) -> Result:
        self.prepare(job)
        shutil.rmtree(self._folder, ignore_errors=True)
        first = first_op(job.text)[0]
        (self._folder / "irs").mkdir(parents=True)
        (self._folder / f"irs/{first}_0.mlir").write_text(without_markers(job.text), encoding="utf-8")
        report = self._folder / "report.json"
        arguments = [sys.executable, "-m", "pytest", "-svv", "-p", "no:cacheprovider"]
        arguments += [f"{self._checkout}/{checkout.TEST_FILE}::test_op_by_op", f"--folder={self._folder}"]
        arguments += [f"--ir-file-prefix=irs/{first}_", "--json-report", f"--json-report-file={report}"]
        if not DEPTHS[job.depth].runs:
            arguments.append("--compile-only")
        started = time.monotonic()
        code = self._run(arguments, self._folder, job.timeout)
        seconds = {"run" if DEPTHS[job.depth].runs else "compile": time.monotonic() - started}
        output = self._output()
        if code is None and CHIP_IN_USE.search(tail(output, 1)):
            raise MachineFaultError(f"another program has the card: {tail(output, 1)}")
        if code is None:
            message = f"no answer in {job.timeout:g} s from the harness"
            verdict = Verdict(stage=first, kind="timeout", message=message, trace=tail(output, 50))
            reusable = False
        elif outcomes := read_outcomes(report):
            verdict, reusable = verdict_of(outcomes, job, first, self._log)
        else:
            raise MachineFaultError(f"the harness tested nothing ({describe_exit(code)}):\n{tail(output)}")
        if verdict.kind and (fault := machine_fault(f"{output}\n{verdict.trace}")):
            raise MachineFaultError(f"this machine failed while the harness tested {job.program.op}: {fault}")
        log = output.encode()
        verdict = replace(verdict, seconds=seconds, log=digest(log))
        notice = "Building kernels, as the harness cannot skip them." if skips_kernels(job.depth) else ""
        return Result(verdict=verdict, blobs={digest(log): log}, reusable=reusable, notice=notice)

    def stop_worker(self, hung: bool = False) -> None:
        pass

    def _run(self, arguments: list[str], folder: Path, timeout: float) -> int | None:
        """Runs a program in a worker, and returns its exit code, or None if the time ran out."""
        environ = dict(self._environ)
        if self._descriptor:
            environ[checkout.DESCRIPTOR_VARIABLE] = self._descriptor
        self._log.write_bytes(b"")
        worker = self._server.spawn()
        worker.send(Command(arguments, str(folder), environ, str(self._log)))
        try:
            return int(worker.receive(int, timeout))
        except WorkerDiedError:
            return -signal.SIGKILL
        except TimeoutError:
            return None
        finally:
            worker.stop()

    def _output(self) -> str:
        """Returns the end of what the last program printed."""
        with self._log.open("rb") as log:
            log.seek(max(0, self._log.stat().st_size - LONGEST_LOG))
            return plain(log.read().decode(errors="replace")).replace(str(self._folder), ".")
