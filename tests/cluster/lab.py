"""A real Ray cluster on loopback, whose nodes can be killed."""

import contextlib
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

import ttchop
import ttchop_cache
from tests.gates import Gate, wait_for
from tests.workspace import kill_with_descendants


class Lab:
    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="lab"))  # short, for Ray's socket paths
        self.address = None
        self.nodes = {}
        self.gates = {}  # by node
        # What every process that loads Ray needs, the build included.
        self.variables = {
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this makes loopback a node's address
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "nowhere",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_gcs_rpc_server_reconnect_timeout_s": "20",  # a lost head is given up sooner
            "RAY_health_check_period_ms": "1000",  # and so is a killed node, which refuses connections
            "RAY_worker_niceness": "0",  # or a busy machine starves the cards
            "RAY_TMPDIR": str(self.folder),
        }
        # Without this file a head asks three clouds' metadata servers where it is, even with statistics off.
        (self.folder / "ray_bootstrap_config.yaml").write_text("{}")
        (self.folder / "absent").mkdir()
        for name in ("torch", "torch_xla"):
            (self.folder / "absent" / f"{name}.py").write_text("raise ImportError('not on a node')")

    def start(self, name, cards, path=(), with_torch=False, **variables):
        """The first node is the head. `path` leads its PYTHONPATH. `with_torch` gives it the tests' own."""
        if with_torch:
            variables |= {name: os.environ.get(name) for name in ("PYTHONPATH", "HOME")}
        log = self.folder / f"{name}.log"
        for _ in range(3):  # Ray gives a node 30 s to start, which a busy machine can miss
            if address := self._launch(name, cards, path, variables, log):
                break
            self._forget(name)
            if "timed out during startup" not in log.read_text():
                break
        assert address.startswith("127.0.0.1:"), log.read_text()
        self.address = address

    def _launch(self, name, cards, path, variables, log):
        packages = [Path(package.__file__).parent.parent for package in (ttchop, ttchop_cache)]
        path = [*path, self.folder / "absent", *packages]
        inherited = {
            key: value
            for key, value in os.environ.items()
            if not key.startswith("RAY_") and not key.lower().endswith("_proxy")
        }
        own = {
            "HOME": str(self.folder),
            "PYTHONPATH": os.pathsep.join(map(str, path)),
            "TTCHOP_CACHE_DIR": str(self.folder / name),
        }
        self.gates[name] = Gate(self.folder / f"{name}.gate")
        self.gates[name].install(own)
        script = Path(__file__).with_name("node.py")
        head = [self.address] if self.nodes else []
        env = inherited | self.variables | own | variables
        with log.open("w") as errors:
            self.nodes[name] = process = subprocess.Popen(
                [sys.executable, "-P", script, name, str(cards), self.folder, *head],
                env={name: value for name, value in env.items() if value is not None},
                cwd=self.folder,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
            )
        return process.stdout.readline().strip()

    def wait_until_ray_agrees(self):
        """Waits until Ray lists no node that was killed. A build would try such a node, and warn of it."""
        head = next(iter(self.nodes.values()))

        def alive():
            print(file=head.stdin, flush=True)
            return sorted(head.stdout.readline().split())

        wait_for(lambda: alive() == sorted(self.nodes))

    def processes(self, name):
        root = psutil.Process(self.nodes[name].pid)
        return [root, *root.children(recursive=True)]

    def actors(self, name):
        return self._running(name, "ray::Card")

    def toolchains(self, name):
        return self._running(name, "ttchop.targets.wheel.worker.main")

    def wait_for_cards(self):
        wait_for(lambda: self.toolchains("one") and self.toolchains("two"))

    @contextlib.contextmanager
    def both_hold_a_job(self):
        """Waits, after a block that starts work, until `one` and `two` each hold a job at their gate."""
        gates = [self.gates["one"], self.gates["two"]]
        for gate in gates:
            gate.close()
        yield
        for gate in gates:
            gate.wait_until_holding()

    def _running(self, name, text):
        found = []
        for process in self.processes(name):
            with contextlib.suppress(psutil.Error):
                if text in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def kill(self, name):
        """As a power cut would: nothing gets to say goodbye."""
        kill_with_descendants(self.nodes[name].pid)
        self._forget(name)

    def _forget(self, name):
        process = self.nodes.pop(name)
        self.gates.pop(name).open()
        process.stdin.close()
        process.stdout.close()
        process.wait()

    def close(self):
        for name in reversed(list(self.nodes)):
            self.kill(name)
        shutil.rmtree(self.folder, ignore_errors=True)
