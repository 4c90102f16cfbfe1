"""`ttchop setup`, with a server on loopback in place of the simulator's address."""

import hashlib
import http.server
import os
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import psutil
import pytest

from tests.gates import wait_for
from tests.sim.conftest import SIMULATOR, needs_simulator
from ttchop.setup.simulator import is_safe
from ttchop.targets.ttnn_wheel import simulator_in, wheel_in
from ttchop.workers.descendants import start_time

pytestmark = pytest.mark.slow
# It says that it is a Blackhole, and can do nothing else.
_HOLLOW = "void libttsim_init(void) {} unsigned libttsim_pci_config_rd32(void) { return 0xb1401e52; }"


def library_of(source, path):
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", path], input=source.encode(), check=True)
    return path


@pytest.fixture(scope="module")
def hollow(tmp_path_factory):
    return library_of(_HOLLOW, tmp_path_factory.mktemp("hollow") / "hollow.so")


@pytest.fixture
def home(project):
    project.env["TTCHOP_HOME"] = str(project.path / "home")
    return project.path / "home"


@pytest.fixture
def served(project):
    """The files of the release by name, each with the length that is claimed for it, or else a redirect."""
    files = {}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if self.path not in files:
                return self.send_error(404)
            if isinstance(files[self.path], str):
                self.send_response(302)
                self.send_header("Location", files[self.path])
                return self.end_headers()
            data, length = files[self.path]
            self.send_response(200)
            self.send_header("Content-Length", str(length or len(data)))
            self.end_headers()
            return self.wfile.write(data)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
        project.env |= {"TTCHOP_SIM_URL": f"http://127.0.0.1:{server.server_port}/", "no_proxy": "127.0.0.1"}
        yield files
        server.shutdown()


@pytest.mark.parametrize(
    ("file", "code", "said"),
    [
        (None, 3, "HTTP Error 404"),
        ((b"half", 8), 3, "IncompleteRead"),
        ((b"<html>", 0), 2, "is not a simulator"),
    ],
)
def test_a_bad_download_leaves_nothing(project, home, served, file, code, said):
    served |= {"/libttsim_bh.so": file} if file else {}
    assert said in project.ttchop("setup", "sim", code=code).err
    assert os.listdir(home) == []


def test_only_https_and_loopback_are_safe():
    safe = ["https://a.test/x", "http://localhost:1/x", "http://127.0.0.2/x", "http://[::1]:1/x"]
    others = ["http://a.test", "http://127.0.0.1.a.test", "http://127.0.0.1@a.test", "ftp://localhost", "x"]
    assert list(filter(is_safe, safe + others)) == safe


def test_plain_http_from_elsewhere_is_refused_also_after_a_redirect(project, home, served, hollow):
    here = project.env["TTCHOP_SIM_URL"]
    elsewhere = here.replace("127.0.0.1", "127.1")  # the same server, by a name that is not trusted
    served |= {"/real": (hollow.read_bytes(), 0), "/libttsim_bh.so": f"{elsewhere}real"}
    served["/libttsim_wh.so"] = f"{here}real"
    assert f"not downloaded from {elsewhere}real" in project.ttchop("setup", "sim", code=2).err
    project.env |= {"http_proxy": here, "no_proxy": ""}  # which would get a path that it does not have
    assert "Downloaded" in project.ttchop("setup", "sim", "--arch", "wormhole", code=2).err
    project.env["TTCHOP_SIM_URL"] = elsewhere
    assert f"not downloaded from {elsewhere}libttsim_bh.so" in project.ttchop("setup", "sim", code=2).err
    assert os.listdir(home) == []


def test_the_digest_is_shown_and_is_checked_before_the_file_is_loaded(project, home, served):
    data = library_of("void libttsim_init(void) { __builtin_trap(); }", project.path / "new.so").read_bytes()
    served["/libttsim_bh.so"], digest = (data, 0), hashlib.sha256(data).hexdigest()
    said = project.ttchop("setup", "sim", "--sha256", "0" * 64, code=2).err
    assert f"the download has the SHA-256 {digest}, not 000" in said
    assert "64 hexadecimal digits" in project.ttchop("setup", "sim", "--sha256", "", code=2).err
    for given in ([], ["--sha256", digest.upper()]):
        said = project.ttchop("setup", "sim", *given, code=3).err
        assert f"Its SHA-256 is {digest}" in said and "needs a processor with AVX2" in said
    assert os.listdir(home) == []


def test_a_kill_of_the_command_leaves_nothing_running(project, home):
    source = '#include <stdlib.h>\nvoid libttsim_init(void) { system("sleep 600 & sleep 600"); }'
    command = ["-m", "ttchop", "setup", "sim", "--simulator", library_of(source, project.path / "slow.so")]
    with project.started(sys.executable, *command) as process:
        below = partial(psutil.Process(process.pid).children, recursive=True)
        wait_for(lambda: [one.name() for one in below()].count("sleep") == 2)
        started = [one.pid for one in below()]
        process.kill()
    wait_for(lambda: not any(map(start_time, started)))


def test_the_chip_is_the_one_that_the_file_says(project, home, served, hollow):
    served["/libttsim_wh.so"] = hollow.read_bytes(), 0
    said = project.ttchop("setup", "sim", "--arch", "wormhole", code=2).err
    assert "Downloaded" in said and "--arch is wormhole, but the download simulates a blackhole chip" in said
    assert "no simulator at none.so" in project.ttchop("setup", "sim", "--simulator", "none.so", code=2).err


def test_a_simulator_that_cannot_add_replaces_nothing_and_doctor_sees_a_broken_one(
    project, home, wheel_home, hollow
):
    (home / ".staging/left-by-a-kill").mkdir(parents=True)
    wheel_in(home).folder.symlink_to(wheel_in(wheel_home).folder)
    (installed := simulator_in(home, "blackhole")).parent.mkdir()
    installed.write_text("the one before")
    said = project.ttchop("setup", "sim", "--simulator", hollow, code=3).err
    assert "ttnn 0.76.0 is installed already" in said and "nothing was installed" in said
    assert (sorted(os.listdir(home)), installed.read_text()) == (["blackhole", "runtime"], "the one before")

    wheel_in(home).folder.unlink()
    [check] = (
        one
        for one in project.ttchop("doctor", "--json", code=3).json()["checks"]
        if one["state"] == "problem"
    )
    assert (check["name"], check["remedy"]) == ("simulator", "ttchop setup sim --arch blackhole")


@needs_simulator
def test_it_downloads_installs_adds_and_can_be_run_again(project, home, served):
    served["/libttsim_bh.so"] = Path(SIMULATOR).read_bytes(), 0
    first = project.ttchop("setup", "sim")
    assert "added two tensors correctly" in first.out and "Installing ttnn" in first.err
    served.clear()
    assert "is installed already" in project.ttchop("setup", "sim").err
    assert sorted(os.listdir(home)) == ["blackhole", "runtime"]


def test_the_runtime_is_set_up_without_a_simulator_and_doctor_tries_it(project, home, wheel_home):
    home.mkdir()
    wheel_in(home).folder.symlink_to(wheel_in(wheel_home).folder)
    said = project.ttchop("setup", "runtime")
    assert "is installed already" in said.err and "The runtime is set up" in said.out
    assert os.listdir(home) == ["runtime"]
    checks = {one["name"]: one["state"] for one in project.ttchop("doctor", "--json").json()["checks"]}
    assert (checks["runtime"], checks["simulator"]) == ("ok", "note")


def test_the_runtime_shares_no_file_with_another_environment(wheel_home):
    numpy = list(wheel_in(wheel_home).folder.glob("lib/*/site-packages/numpy/*.py"))
    assert {file.stat().st_nlink for file in numpy} == {1}
