import json
import os
import subprocess
import sys

import pytest

from tests.targets.machine import FIRST, SECOND, STAND_INS
from ttchop.deps import installed
from ttchop.deps.installed import INSTALL_COMMAND
from ttchop.doctor import installation
from ttchop.doctor.trials import try_target
from ttchop.records.options import Options
from ttchop.records.targets import Machine
from ttchop.targets.resolve import resolve

STANDALONE = {
    "torch": "2.9.0",
    "torch_xla": "2.9.0",
    "jax": "0.10.2",
    "jaxlib": "0.10.2",
    "jax_tt_plugin": "0.1.3",
}
OFFICIAL = {
    "torch": "2.11.0+cpu",
    "torch_xla": "2.9.0+git1",
    "jax": "0.7.1",
    "jaxlib": "0.7.1",
    "pjrt_plugin_tt": "1",
}


@pytest.fixture
def with_packages(tmp_path, monkeypatch, machine):
    """The checks, by name, of an environment that holds these packages alone."""

    def checks(packages):
        for name, version in packages.items():
            (tmp_path / f"{name}-{version}.dist-info").mkdir()
        monkeypatch.setattr(installed, "search_path", lambda: [str(tmp_path)])
        return {check.name: check for check in installation.installation()}

    return checks


def problems(checks):
    return {name: check for name, check in checks.items() if check.state == "problem"}


def doctor(tmp_path, *flags, code=0, **environ):
    done = subprocess.run(
        [sys.executable, "-m", "ttchop", "doctor", *flags],
        env=os.environ | {"TTCHOP_CACHE_DIR": str(tmp_path / "store")} | environ,
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == code, done.stdout + done.stderr
    return done


def answer(tmp_path, *flags, code=0, **environ):
    found = json.loads(doctor(tmp_path, "--json", *flags, code=code, **environ).stdout)
    assert (found["format"], found["ready"]) == (1, code == 0)
    return {check["name"]: check for check in found["checks"]}


@pytest.mark.parametrize("packages", [STANDALONE, OFFICIAL])
def test_both_stacks_are_sound(with_packages, packages):
    assert problems(with_packages(packages)) == {}


def test_a_core_install_gets_the_exact_command(with_packages):
    checks = with_packages({})
    assert {name: check.remedy for name, check in problems(checks).items()} == {
        "torch": INSTALL_COMMAND,
        "jax": INSTALL_COMMAND,
    }
    assert checks["extras"].remedy.endswith("install 'ttchop[remote,ray,pytest]'")


def test_torch_must_match_torch_xla(with_packages):
    (found,) = problems(with_packages(STANDALONE | {"torch": "2.10.0"})).values()
    assert found.detail == "torch 2.10.0, torch-xla 2.9.0: they must be of one release"


def test_tenstorrents_torch_is_never_to_be_replaced(with_packages):
    checks = with_packages(OFFICIAL | {"jax": "0.8.0", "jax_tt_plugin": "0.1.3"})
    assert "standalone" not in checks["jax"].remedy
    assert checks["plugins"].remedy.endswith("uninstall jax-tt-plugin")


@pytest.mark.parametrize("libc", [("glibc", "2.31"), ("glibc", "2.4"), ("", "")])
def test_an_old_glibc(with_packages, monkeypatch, libc):
    monkeypatch.setattr("platform.libc_ver", lambda: libc)
    assert "needs glibc 2.34" in problems(with_packages(STANDALONE))["system"].detail


def test_a_python_without_its_shared_library(with_packages, monkeypatch):
    monkeypatch.setattr("sysconfig.get_python_version", lambda: "3.0")
    found = problems(with_packages(STANDALONE))["python"]
    assert "no libpython3.0.so.1.0" in found.detail
    assert "apt-get install libpython3.0" in found.remedy


def test_a_card_without_its_driver(with_packages, machine):
    (device := machine.root / "sys/bus/pci/devices" / FIRST).mkdir(parents=True)
    (device / "vendor").write_text("0x1e52\n")
    assert "modprobe" in with_packages(STANDALONE)["cards"].remedy


@pytest.mark.slow
def test_this_environment_is_ready(tmp_path):
    lines = doctor(tmp_path, "--target", "mock").stdout.splitlines()
    assert lines[-1] == "Ready to build."
    assert [line.split()[:2] for line in lines[-6:-2]] == [
        ["ok", "mock"],
        ["note", "runtime"],
        ["note", "simulator"],
        ["ok", "export"],
    ]


@pytest.mark.slow
def test_each_card_is_tried_and_a_broken_torch_xla_is_quoted(tmp_path, machine):
    machine.add_card(0, FIRST)
    machine.add_card(1, SECOND)
    machine.switch(f"wedged-{SECOND}")
    (tmp_path / "torch.py").write_text("raise ImportError('undefined symbol: _ZN5torch')")
    path = os.pathsep.join([str(tmp_path), os.environ["PYTHONPATH"]])
    checks = answer(tmp_path, f"--plugin={machine.plugin}", code=3, PYTHONPATH=path)
    assert checks["card 0"]["detail"] == "an addition ran, with the right numbers"
    assert "failed its health check" in checks["card 1"]["detail"]
    assert checks["export"]["detail"] == "ImportError: undefined symbol: _ZN5torch"


@pytest.mark.slow
def test_a_missing_kernel_compiler_gets_its_installer(machine, store):
    machine.add_card(0, FIRST)
    (machine.root / f"refuses-{FIRST}").write_text("sfpi not found at runtime/sfpi or /opt/tenstorrent/sfpi")
    (check,) = try_target(resolve(Options(plugin=str(machine.plugin)), store), Machine(), store)
    assert (check.state, check.remedy) == ("problem", "tt-forge-install")


@pytest.mark.slow
def test_a_bad_store_and_a_bad_flag(tmp_path):
    assert "no plugin at" in doctor(tmp_path, "--plugin=none.so", "--self-test", code=2).stderr
    (tmp_path / "file").touch()
    assert "not a folder" in answer(tmp_path, "--cache-dir=file", code=3)["store"]["detail"]


@pytest.mark.slow
def test_the_self_test_on_the_mock(tmp_path):
    checks = answer(tmp_path, "--self-test", "--target=mock")
    assert checks["build"]["detail"].endswith("evidence ran")
    assert checks["rebuild"]["state"] == "ok"
    assert "failed to legalize" in checks["finding"]["detail"]


@pytest.mark.slow
@pytest.mark.full
def test_the_self_test_takes_a_card_and_tenstorrents_front_end_if_they_are_there(tmp_path, machine):
    machine.add_card(0, FIRST)
    plugin = f"--plugin={machine.plugin}"
    absent = answer(tmp_path, plugin, "--front-end=tt", code=3)
    assert "tt_torch is not installed" in absent["front end"]["detail"]
    path = os.pathsep.join([str(STAND_INS / "tenstorrent"), os.environ["PYTHONPATH"]])
    assert answer(tmp_path, plugin, PYTHONPATH=path)["export"]["detail"].endswith("front end tt loads")
    checks = answer(tmp_path, "--self-test", plugin, PYTHONPATH=path)
    assert checks["build"]["detail"].endswith("front end tt, evidence matched")
