"""The pool on a real cluster of two nodes, whose Python cannot import torch."""

import contextlib
import os
import shutil
import socket
from pathlib import Path

import msgspec
import numpy as np
import psutil
import pytest
from msgspec.structs import replace

import ttchop
from tests.gates import wait_for
from tests.targets.machine import FIRST, SECOND, STAND_INS, FakeMachine
from tests.targets.programs import ADD, CHOLESKY, elementwise, job
from ttchop.errors import InputError, ToolError
from ttchop.ir.worker.input_values import Packed, Sample
from ttchop.pools.pool import open_pool
from ttchop.pools.ray import connection
from ttchop.pools.ray.target import resolve_on_cluster
from ttchop.records.job import Tolerance
from ttchop.records.options import Options
from ttchop.records.targets import Machine
from ttchop.targets.resolve import has_card, resolve

pytestmark = pytest.mark.slow

ON_THE_FAKE_MACHINE = f"""
import os, pathlib, runpy
from ttchop.targets import cards
cards.ROOT = pathlib.Path(os.environ["STAND_IN_MACHINE"])
runpy.run_path({str(STAND_INS / "device" / "sitecustomize.py")!r})
"""


@pytest.fixture
def new_pool(store):
    @contextlib.contextmanager
    def new(address, target="mock", **machine):
        resolved = resolve(Options(target=target), store)
        with contextlib.closing(open_pool(resolved, Machine(ray=address, **machine), store, False)) as pool:
            yield pool

    return new


def compiles(count):
    return [job(elementwise("add", f"{size + 1}x32xf32", 2), "compile") for size in range(count)]


def outcomes(futures):
    verdicts = [future.result(300).verdict for future in futures]
    return [(verdict.stage, verdict.kind, verdict.evidence, verdict.message) for verdict in verdicts]


COMPILED = ("compiled", None, "compiled", "")


def test_verdicts_equal_local_ones_and_nothing_is_left_running(lab, new_pool, capfd):
    jobs = [job(ADD), job(CHOLESKY), *compiles(2)]
    with new_pool(None) as pool:
        expected = outcomes(map(pool.submit, jobs))
    assert [kind for _, kind, *_ in expected] == [None, "unsupported", None, None]
    with new_pool(lab.address) as pool:
        lab.wait_for_cards()
        futures = [pool.submit(one) for one in jobs]
        assert outcomes(futures) == expected
        assert b"ttnn.add" in futures[0].result().blobs[futures[0].result().verdict.ttnn]
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                sockets = process.net_connections()
                ends = {
                    end.ip.removeprefix("::ffff:") for one in sockets for end in (one.laddr, one.raddr) if end
                }
                assert ends <= {"127.0.0.1", "::1"}, process.cmdline()
    for name in lab.nodes:
        assert not lab.toolchains(name)
        assert not list((lab.folder / name).glob("scratch/*/"))
    assert capfd.readouterr() == ("", "")


def test_a_killed_node_s_job_runs_elsewhere(lab, new_pool, capfd):
    with new_pool(lab.address) as pool:
        with lab.both_hold_a_job():
            futures = [pool.submit(one) for one in compiles(60)]
        lab.gates["one"].open()
        wait_for(lambda: sum(future.done() for future in futures) == 59)
        lab.kill("two")
        assert outcomes(futures) == [COMPILED] * 60
    [warning] = capfd.readouterr().err.splitlines()
    assert warning.startswith("warning: a card of node two was lost: ")


@pytest.mark.full
def test_with_one_job_at_a_time_a_killed_actor_is_replaced(lab, new_pool):
    with new_pool(lab.address, jobs=1) as pool:
        assert outcomes(map(pool.submit, compiles(1))) == [COMPILED]
        [name] = [name for name in lab.nodes if lab.toolchains(name)]
        toolchain = lab.toolchains(name)
        for actor in lab.actors(name):
            actor.kill()
        assert outcomes(map(pool.submit, compiles(2))) == [COMPILED] * 2
        wait_for(lambda: all(not one.is_running() or one.status() == "zombie" for one in toolchain))


def test_nodes_that_differ_are_refused_also_when_they_join_late(lab, new_pool, capfd, tmp_path):
    copy = shutil.copytree(Path(ttchop.__file__).parent, tmp_path / "other" / "ttchop")
    with (copy / "targets" / "diagnose.py").open("a") as file:
        file.write("CHANGED = True\n")
    with new_pool(lab.address) as pool:
        lab.wait_for_cards()
        lab.start("tuned", 2, TT_METAL_WATCHER="1")
        lab.start("stale", 1, path=[copy.parent])
        said = []
        wait_for(lambda: said.extend(capfd.readouterr().err.splitlines()) or len(said) >= 2)
        assert outcomes([pool.submit(one) for one in compiles(6)]) == [COMPILED] * 6
        assert not lab.toolchains("tuned") + lab.toolchains("stale")
    stale, tuned = sorted(said + capfd.readouterr().err.splitlines())
    assert stale == "warning: node stale is refused: it has another version of ttchop"
    assert tuned.startswith("warning: node tuned is refused: its toolchain differs: $TT_METAL_WATCHER is ")


def test_with_every_node_refused_there_is_no_verdict(lab, store, tmp_path):
    (tmp_path / "plugin.so").write_bytes(b"a plugin that only this machine has")
    target = resolve(Options(target="mock", plugin=str(tmp_path / "plugin.so")), store)
    (tmp_path / "plugin.so").unlink()
    with contextlib.closing(open_pool(target, Machine(ray=lab.address), store, False)) as pool:
        error = pool.submit(job(ADD)).exception(300)
    assert isinstance(error, ToolError)
    for name in lab.nodes:
        assert f"node {name} is refused: its toolchain differs: plugin is " in str(error)


def test_a_sample_travels_as_bytes(lab, new_pool):
    ones = Packed("float32", (32, 32), memoryview(np.ones(1024, np.float32).tobytes()))
    twos = replace(ones, data=memoryview(np.full(1024, 2, np.float32).tobytes()))
    with new_pool(lab.address, "cpu", jobs=1) as pool:
        for expected, kind in ((twos, None), (ones, "mismatch")):
            # A pipe can be read once: a node that opened the path as well would find nothing.
            readable, writable = os.pipe()
            os.write(writable, msgspec.msgpack.encode(Sample([ones, ones], [expected])))
            os.close(writable)
            path = f"/proc/{os.getpid()}/fd/{readable}"
            future = pool.submit(job(ADD, sample=path, tolerance=Tolerance(0.99, None)))
            assert future.result(300).verdict.kind == kind
            os.close(readable)


def test_a_sample_that_is_gone_gives_no_verdict(lab, new_pool, tmp_path):
    with new_pool(lab.address, "cpu") as pool, pytest.raises(ToolError, match="cannot read the values"):
        pool.submit(job(ADD, sample=str(tmp_path / "gone"))).result(300)


def test_a_bad_compile_option_is_bad_input(lab, new_pool):
    with new_pool(lab.address, jobs=1) as pool, pytest.raises(InputError, match="compile options"):
        pool.submit(job(ADD, "compile", compile_options={"optimization_level": "high"})).result(300)


@pytest.mark.full
def test_a_second_pool_waits_for_the_cards_of_the_first(lab, new_pool):
    with contextlib.ExitStack() as stack:
        with new_pool(lab.address):
            lab.wait_for_cards()
            future = stack.enter_context(new_pool(lab.address)).submit(compiles(1)[0])
            with pytest.raises(TimeoutError):
                future.result(5)
        assert outcomes([future]) == [COMPILED]


def test_closing_ends_running_jobs_and_drops_waiting_ones(lab, new_pool):
    with new_pool(lab.address) as pool, lab.both_hold_a_job():
        futures = [pool.submit(one) for one in compiles(60)]
    assert all(future.done() for future in futures)
    assert futures[-1].cancelled()
    assert any(not future.cancelled() and future.exception() for future in futures)
    assert "stopped" in str(pool.submit(job(ADD)).exception(0))
    assert not lab.toolchains("two")


@pytest.mark.skipif(has_card(), reason="needs a machine without a card")
def test_with_no_card_anywhere_auto_is_the_mock_and_device_an_error(lab, store):
    assert resolve_on_cluster(Options(), lab.address, store) == resolve(Options(target="mock"), store)
    with pytest.raises(ToolError, match=r"node one: there is no card.*\n  node two: there is no card"):
        resolve_on_cluster(Options(target="device"), lab.address, store)


@pytest.mark.full
def test_a_machine_without_a_card_tests_on_those_of_a_node(lab, store, tmp_path):
    """The cards are stand-ins."""
    machine = FakeMachine(tmp_path / "machine")
    machine.add_card(0, FIRST)
    machine.add_card(1, SECOND)
    machine.add_card(2, "0000:81:00.0", firmware="18.0.0.0")
    (machine.root / "sitecustomize.py").write_text(ON_THE_FAKE_MACHINE)
    lab.start("cards", 3, [machine.root], STAND_IN_MACHINE=str(machine.root))
    target = resolve_on_cluster(Options(plugin=str(machine.plugin)), lab.address, store)
    assert (target.name, target.parts["board"], target.parts["firmware"]) == ("device", "p150", "19.1.0.0")
    machine.switch("busy")
    busy = job(elementwise("abs", "4x8xf32"), tolerance=Tolerance(0.99, None))
    with contextlib.closing(open_pool(target, Machine(ray=lab.address), store, True)) as pool:
        futures = [pool.submit(busy) for _ in range(4)]
        wait_for(lambda: machine.has("run", 2))
        machine.switch("busy", on=False)
        assert [future.result(300).verdict.evidence for future in futures] == ["matched"] * 4
    assert sorted(machine.journal("open", "close")) == [
        (event, card) for event in ("close", "open") for card in (FIRST, SECOND)
    ]


def test_a_wrong_token_is_explained(lab, new_pool, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "that of another cluster")
    with new_pool(lab.address) as pool, pytest.raises(ToolError, match=r"cannot join.*[Aa]uthentic"):
        pool.submit(job(ADD)).result(300)


def test_a_port_that_is_not_ray_s_costs_a_bounded_wait(lab, new_pool, monkeypatch):
    monkeypatch.setattr(connection, "_CONNECT_TIMEOUT", 4)
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        new_pool(f"127.0.0.1:{silent.getsockname()[1]}") as pool,
    ):
        assert "gave no answer in 4 s" in str(pool.submit(job(ADD)).exception(300))


@pytest.mark.full
def test_a_lost_head_ends_the_jobs_and_not_the_command(lab, new_pool):
    with new_pool(lab.address) as pool:
        with lab.both_hold_a_job():
            futures = [pool.submit(one) for one in compiles(60)]
        lab.kill("one")
        wait_for(lambda: all(future.done() for future in futures))
    errors = [future.exception() for future in futures if future.exception()]
    assert errors
    assert all(isinstance(error, ToolError) and "lost the Ray cluster" in str(error) for error in errors)
