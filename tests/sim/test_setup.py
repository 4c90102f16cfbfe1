"""`ttchop setup sim`, with a server on loopback in place of the release's address."""

import http.server
import os
import subprocess
import threading
from pathlib import Path

import pytest

from tests.sim.conftest import SIMULATOR, needs_simulator
from ttchop.targets.ttnn_wheel import simulator_in, wheel_in

pytestmark = pytest.mark.slow
# It says that it is a Blackhole, and can do nothing else.
_HOLLOW = "void libttsim_init(void) {} unsigned libttsim_pci_config_rd32(void) { return 0xb1401e52; }"


@pytest.fixture(scope="module")
def hollow(tmp_path_factory):
    library = tmp_path_factory.mktemp("hollow") / "hollow.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=_HOLLOW.encode(), check=True)
    return library


@pytest.fixture
def home(project):
    project.env["TTCHOP_HOME"] = str(project.path / "home")
    return project.path / "home"


@pytest.fixture
def served(project):
    """The files of the release by name, each with the length that is claimed for it."""
    files = {}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if self.path not in files:
                return self.send_error(404)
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


def test_the_runtime_shares_no_file_with_another_environment(wheel_home):
    numpy = list(wheel_in(wheel_home).folder.glob("lib/*/site-packages/numpy/*.py"))
    assert {file.stat().st_nlink for file in numpy} == {1}
