"""Tries jobs through tt-xla's own op_by_op_test.py: one run of pytest for each."""

import shutil
import signal
import sys
import time

from msgspec.structs import replace

from ttchop.deps.variables import VISIBLE_DEVICES
from ttchop.ir.text import first_op, without_markers
from ttchop.records.depths import DEPTHS, skips_kernels
from ttchop.records.job import Job, Result
from ttchop.records.verdict import Verdict
from ttchop.targets.diagnose import machine_fault, plain
from ttchop.targets.environment import after_loading
from ttchop.targets.harness import checkout, given_descriptor
from ttchop.targets.harness.messages import Command
from ttchop.targets.harness.report import read_outcomes, verdict_of
from ttchop.targets.runner import LONGEST_LOG, MachineFaultError, RunnerSetup
from ttchop.workers.process import WorkerDiedError, describe_exit, tail
from ttchop_cache import digest


class HarnessRunner:
    """The Runner of the harness."""

    jobs_in_worker = 0  # each job has a process of its own

    def __init__(self, setup: RunnerSetup) -> None:
        assert setup.target.harness
        self._server = setup.servers.first
        self._checkout = setup.target.harness
        self._descriptor = setup.target.system_desc
        self._folder = setup.folder / "run"  # the harness writes files of fixed names where it runs
        self._log = setup.folder / "output.log"
        # A slot without a card must open none, as it holds no lock.
        environ = {VISIBLE_DEVICES: "", **setup.server_environ, **setup.slot_environ}
        environ |= after_loading(setup.target, setup.kernels, environ)
        environ[given_descriptor.VARIABLE] = self._descriptor or ""  # the user's is in no key
        self._environ = environ | checkout.environment(self._checkout, environ)
        self._environ.pop("PYTEST_ADDOPTS", None)  # it is for the user's own pytest, and is in no key

    def prepare(self, job: Job) -> None:
        pass

    def attempt(self, job: Job) -> Result:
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
        if self._descriptor:
            arguments += ["-p", given_descriptor.__name__]
        started = time.monotonic()
        code = self._run(arguments, job.timeout)
        seconds = {"run" if DEPTHS[job.depth].runs else "compile": time.monotonic() - started}
        output = self._output()
        if code is None:
            message = f"no answer in {job.timeout:g} s from the harness"
            verdict = Verdict(stage=first, kind="timeout", message=message, trace=tail(output, 50))
            reusable = False
        elif outcomes := read_outcomes(report):
            verdict, reusable = verdict_of(outcomes, job, first, output)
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

    def _run(self, arguments: list[str], timeout: float) -> int | None:
        """Runs a program in a worker, and returns its exit code, or None if the time ran out."""
        self._log.write_bytes(b"")
        worker = self._server.spawn()
        worker.send(Command(arguments, str(self._folder), self._environ, str(self._log)))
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
