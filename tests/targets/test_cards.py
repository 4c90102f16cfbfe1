"""`--target device`, on stand-in cards."""

from concurrent.futures import wait

import pytest

from tests.gates import wait_for
from tests.ir.test_memory import function, tensor, ttnn
from tests.stand_ins.gates.hang_timer import timed_from
from tests.targets.machine import FIRST, SECOND
from tests.targets.programs import elementwise, job
from tests.targets.sharded import sharded
from tests.workspace import Workspace
from ttchop.errors import InputError, ToolError
from ttchop.pools.card_lock import CardLock
from ttchop.records.job import Tolerance
from ttchop.records.options import Options
from ttchop.targets.backend import backend_of
from ttchop.targets.cards import visible_cards
from ttchop.targets.resolve import resolve
from ttchop.workers.channel import Channel

pytestmark = pytest.mark.slow


def unary(op, **fields):
    return job(elementwise(op, "4x8xf32"), tolerance=Tolerance(0.99, None), **fields)


GOOD, CRASH, REFUSED = unary("negate"), unary("cosine"), unary("ceil")
HANG, WRECKER, BUSY = unary("sine", timeout=0.5), unary("sqrt"), unary("abs")
RESET = 'cd "$STAND_IN_MACHINE"; rm "wedged-$TTCHOP_CARD_ADDRESS"; echo "reset $TTCHOP_CARD" >> journal'
RESET_ALL = 'cd "$STAND_IN_MACHINE"; rm refuses-*; echo "reset ${TT_VISIBLE_DEVICES:-all}" >> journal'
STUCK = "Device 0 init: failed to initialize FW! Try resetting the board."


@pytest.fixture
def cards_of(machine, pool_of):
    machine.add_card(1, FIRST)  # the driver's numbers need not follow the addresses
    machine.add_card(0, SECOND)
    return lambda **fields: pool_of(plugin=str(machine.plugin), **{"devices": ("0",)} | fields)


@pytest.fixture
def timed_from_hang(machine, monkeypatch):
    """Keeps HANG's short time limit from striking before the program is compiled and hangs."""
    monkeypatch.setattr(Channel, "receive", timed_from(lambda: machine.root / "hanging", Channel.receive))


def is_free(number):
    lock = CardLock(visible_cards({})[number])
    try:
        return lock.take()
    finally:
        lock.release()


def test_a_card_is_checked_once_and_closed_in_order(machine, cards_of):
    pool = cards_of(devices=("1",))
    assert [pool.submit(GOOD).result().verdict.evidence for _ in range(2)] == ["matched"] * 2
    assert (is_free(0), is_free(1)) == (True, False)
    pool.close()
    assert machine.journal() == [(event, SECOND) for event in ("open", "check", "run", "run", "close")]
    assert is_free(1)


def test_each_card_has_one_worker(machine, cards_of):
    machine.switch("busy")
    pool = cards_of(devices=(), jobs=8)
    futures = [pool.submit(BUSY) for _ in range(5)]
    wait_for(lambda: machine.has("run", 2))
    machine.switch("busy", on=False)
    assert [future.result().verdict.kind for future in futures] == [None] * 5
    assert sorted(machine.journal("open")) == [("open", FIRST), ("open", SECOND)]


def test_a_crash_or_a_hang_costs_one_verdict(machine, cards_of, timed_from_hang):
    pool = cards_of()
    crashed, hung, passed = (pool.submit(each).result() for each in (CRASH, HANG, GOOD))
    assert (crashed.verdict.kind, crashed.reusable) == ("crash", True)
    assert crashed.verdict.message == "the worker died of signal SIGSEGV while running"
    assert (hung.verdict.kind, hung.verdict.stage, hung.reusable) == ("timeout", "compiled", False)
    assert passed.verdict.evidence == "matched"
    # The crash is repeated in a fresh worker, the hang is not, and a check follows each.
    assert machine.events("run", "check") == ["check", "run"] * 4


@pytest.mark.parametrize(("op", "said"), [("cbrt", "killed"), ("floor", "No space left on device")])
def test_a_fault_of_the_machine_is_tried_twice_and_is_no_verdict(machine, cards_of, op, said):
    pool = cards_of()
    with pytest.raises(ToolError, match=said):
        pool.submit(unary(op)).result()
    assert machine.events("run") == ["run"] * 2
    assert pool.submit(GOOD).result().verdict.kind is None


def test_a_card_that_a_hang_wedged_gives_no_more_verdicts(machine, cards_of, timed_from_hang):
    machine.switch("hangs-wedge")
    pool = cards_of()
    for each in (HANG, GOOD):
        with pytest.raises(
            ToolError,
            match=r"card 0 .* after stablehlo.sine ended in `timeout`(?s:.*)`tt-smi -r 0000:01:00.0`",
        ):
            pool.submit(each).result()
    assert machine.events("run") == ["run"]


def test_a_hang_counts_if_it_repeats_after_the_reset(machine, cards_of, timed_from_hang, capsys):
    machine.switch("hangs-wedge")
    pool = cards_of(reset_command=RESET)
    assert [pool.submit(each).result().verdict.kind for each in (HANG, GOOD)] == ["timeout", None]
    assert machine.events("run", "reset") == ["run", "reset", "run", "reset", "run"]
    assert capsys.readouterr().err.count("Resetting it") == 2


def test_the_next_op_is_not_blamed_for_a_broken_card(machine, cards_of):
    pool = cards_of(reset_command=RESET)
    pool.submit(WRECKER).result()
    assert pool.submit(GOOD).result().verdict.evidence == "matched"
    assert machine.journal("reset") == [("reset", "0")]


@pytest.mark.parametrize(
    ("command", "said"),
    [("echo no board; exit 4", "failed: exit code 4 no board"), ("true", "after a reset too")],
)
def test_a_reset_that_does_not_help(machine, cards_of, command, said):
    machine.switch(f"wedged-{FIRST}")
    with pytest.raises(ToolError, match=said):
        cards_of(reset_command=command).submit(GOOD).result()
    assert machine.events("run") == []


@pytest.mark.parametrize(
    ("refusal", "users", "command", "said"),
    [
        (STUCK, ("4242", ""), RESET, "as card 0 .* is in use by process 4242"),
        (STUCK, (None, None), RESET, "does not say who has it open"),
        (STUCK, ("", "0"), RESET_ALL, r"names no card and card 1 .* is in use.*\$TTCHOP_CARD_ADDRESS"),
        ("Failed to pin hugepages", ("", ""), RESET, "nothing shows that the fault is the card's"),
        (f"No space left on device. {STUCK}", ("", ""), RESET, "nothing shows"),
    ],
)
def test_no_reset_without_proof(machine, cards_of, refusal, users, command, said):
    (machine.root / f"refuses-{FIRST}").write_text(refusal)
    for node, listed in zip((1, 0), users, strict=True):
        machine.users(node).unlink() if listed is None else machine.users(node).write_text(listed)
    with pytest.raises(ToolError, match=f"\nIt was not reset.*{said}"):
        cards_of(reset_command=command).submit(GOOD).result()
    assert machine.events() == []


def test_a_command_for_all_cards_runs_while_all_are_idle(machine, cards_of, monkeypatch):
    monkeypatch.setenv("TT_VISIBLE_DEVICES", "0")  # tt-smi must count the cards as $TTCHOP_CARD does
    (machine.root / f"refuses-{FIRST}").write_text(STUCK)
    assert cards_of(reset_command=RESET_ALL).submit(GOOD).result().verdict.kind is None
    assert machine.journal("reset") == [("reset", "all")]


def test_a_card_that_opens_is_ours_also_under_an_old_driver(machine, cards_of):
    machine.users(1).unlink()
    machine.users(0).unlink()
    machine.switch(f"wedged-{FIRST}")
    assert cards_of(reset_command=RESET).submit(GOOD).result().verdict.kind is None
    assert machine.journal("reset") == [("reset", "0")]


def test_a_card_that_worked_is_stuck_whatever_it_says(machine, cards_of):
    pool = cards_of(reset_command=RESET_ALL)
    pool.submit(GOOD).result()
    with pool.reserve_device():
        (machine.root / f"refuses-{FIRST}").write_text("an error that no one has seen before")
    assert pool.submit(GOOD).result().verdict.kind is None
    assert machine.events("reset") == ["reset"]


@pytest.mark.parametrize("board", ["p300c", "p150a"])
def test_a_chip_opens_alone_whatever_the_machines_mesh(machine, pool_of, monkeypatch, board):
    machine.add_card(0, FIRST, board=board)
    machine.add_card(1, SECOND, board=board)
    machine.add_mesh("p150")
    monkeypatch.setenv("TT_MESH_GRAPH_DESC_PATH", str(machine.add_mesh("p300")))
    assert pool_of(plugin=str(machine.plugin)).submit(GOOD).result().verdict.evidence == "matched"


def test_a_card_that_does_not_say_its_board_is_left_out(machine, pool_of, capsys):
    machine.add_card(0, FIRST, board="unknown", firmware="unknown")
    machine.add_card(1, SECOND)
    assert pool_of(plugin=str(machine.plugin)).submit(GOOD).result().verdict.kind is None
    assert machine.journal("open") == [("open", SECOND)]
    assert f"Going on without card 0 ({FIRST})" in capsys.readouterr().err


def test_devices_chooses_among_cards_of_two_kinds(machine, tmp_path):
    machine.add_card(0, FIRST, "0x401e", "n150")
    machine.add_card(1, SECOND)
    space = Workspace(tmp_path)
    (space.path / "negate.mlir").write_text(elementwise("negate", "4x8xf32"))
    command = ("build", "--ir=negate.mlir", f"--plugin={machine.plugin}", "--json")
    assert "Choose with --devices" in space.ttchop(*command, code=2).err
    assert space.ttchop(*command, "--devices=41:00.0").json()["toolchain"]["arch"] == "blackhole"
    assert machine.journal("run") == [("run", SECOND)]


def test_an_unknown_option_that_the_plugin_ignores_gets_a_note(machine, tmp_path):
    machine.add_card(0, FIRST)
    space = Workspace(tmp_path)
    (space.path / "negate.mlir").write_text(elementwise("negate", "4x8xf32"))
    command = ("build", "--ir=negate.mlir", f"--plugin={machine.plugin}", "--option=opt_level=1", "--json")
    (note,) = space.ttchop(*command).json()["notes"]
    assert "no compile option opt_level" in note and note.endswith("Did you mean optimization_level?")


def test_a_gap_of_a_simulator_that_the_plugin_opens_is_no_crash(machine, pool_of, tmp_path):
    (tmp_path / "libttsim.so").write_text("a simulator")
    (tmp_path / "soc_descriptor.yaml").write_text("arch_name: BLACKHOLE")
    machine.switch("has-mock")
    machine.switch("simulator-gap")
    pool = pool_of(plugin=str(machine.plugin), simulator=str(tmp_path / "libttsim.so"))
    verdict = pool.submit(GOOD).result().verdict
    assert (verdict.kind, verdict.evidence) == ("inconclusive", "compiled")
    assert verdict.message.startswith("the simulator lacks what a kernel needs: ERROR: Unimplemented")


def test_a_wedged_card_is_passed_over(machine, cards_of, capsys):
    machine.switch(f"wedged-{FIRST}")
    assert cards_of(devices=()).submit(GOOD).result().verdict.kind is None
    assert machine.journal("run") == [("run", SECOND)]
    assert "Going on without that card" in capsys.readouterr().err


def test_a_second_build_waits_visibly(machine, cards_of, capsys):
    first, second = cards_of(), cards_of()
    first.submit(GOOD).result()
    waiting = second.submit(GOOD)
    wait_for(lambda: f"Waiting for card 0 ({FIRST})" in capsys.readouterr().err)
    assert machine.events("open") == ["open"]
    assert cards_of(devices=()).submit(GOOD).result().verdict.kind is None  # it takes the free card
    first.close()
    assert waiting.result().verdict.kind is None
    assert machine.journal("open") == [("open", SECOND), ("open", FIRST)]


def test_closing_ends_the_wait_for_a_lock(cards_of, capsys):
    pool = cards_of()
    lock = CardLock(visible_cards({})[0])
    assert lock.take()
    waiting = pool.submit(GOOD)
    wait_for(lambda: "Waiting" in capsys.readouterr().err)
    pool.close()
    lock.release()
    with pytest.raises(ToolError, match="stopped"):
        waiting.result()


@pytest.mark.parametrize("setting", ["LEVEL=ERROR", "FILE=runtime.log", "TYPES=Op"])
def test_the_wait_for_another_program_is_shown(machine, cards_of, capsys, monkeypatch, setting):
    monkeypatch.setenv(*f"TT_METAL_LOGGER_{setting}".split("="))
    machine.switch("held-by-another")
    waiting = cards_of().submit(GOOD)
    wait_for(lambda: "held by PID: 4242" in capsys.readouterr().err)
    machine.switch("held-by-another", on=False)
    assert waiting.result().verdict.kind is None


def test_a_lent_card_is_closed_and_stays_locked(machine, cards_of):
    pool = cards_of()
    pool.submit(GOOD).result()
    with pool.reserve_device() as environ:
        waiting = pool.submit(GOOD)
        assert environ["TT_VISIBLE_DEVICES"] == FIRST
        assert "JAX_ENABLE_X64" not in environ
        assert not is_free(0)
        with pytest.raises(TimeoutError):
            waiting.result(0.5)
        assert machine.events()[-1] == "close"
    assert waiting.result().verdict.kind is None
    assert machine.events() == ["open", "check", "run"]  # the borrower may have wedged it


def test_a_refusal_is_given_in_the_runtimes_words(cards_of):
    result = cards_of().submit(REFUSED).result()
    assert result.verdict.kind == "runtime_error"
    assert result.verdict.message == "TT_FATAL: Activation tensor must have batch size 1. got 2204"


def test_bad_choices_of_cards(cards_of):
    with pytest.raises(InputError, match=rf"--devices names the card '7'.* card 1 \({SECOND}\)"):
        cards_of(devices=("7",))
    with pytest.raises(InputError, match="the target is mock"):
        cards_of(target="mock")


def test_a_chip_of_another_kind_gives_no_verdict(machine, pool_of):
    machine.switch("has-mock")
    pool = pool_of(plugin=str(machine.plugin), target="mock", arch="wormhole")
    with pytest.raises(InputError, match="a Blackhole chip, not wormhole"):
        pool.submit(GOOD).result()


@pytest.mark.parametrize("has_mock", [True, False])
def test_a_build_on_a_card_has_its_first_pass_on_the_mock_if_that_opens(machine, tmp_path, has_mock):
    machine.add_card(0, FIRST)
    space = Workspace(tmp_path)
    if has_mock:
        machine.switch("has-mock")
        (descriptor := tmp_path / "cluster.yaml").write_text("arch: blackhole")
        space.env["TT_METAL_MOCK_CLUSTER_DESC_PATH"] = str(descriptor)
    (space.path / "negate.mlir").write_text(elementwise("negate", "4x8xf32"))
    done = space.ttchop("build", "--ir=negate.mlir", f"--plugin={machine.plugin}", "--devices=0", "--json")
    assert (done.json()["evidence"], done.json()["work"]["ops_tested"]) == ("matched", 1)
    assert machine.journal("run") == [("run", "none")] * has_mock + [("run", FIRST)]
    assert ("Going on without a first pass on the mock card" in done.err) != has_mock


def test_a_card_runs_what_the_account_calls_too_large_and_its_answer_stands(machine, cards_of):
    (machine.root / "ttnn").write_text(ttnn(function("main", [tensor("tile")] * 1000, "return")))
    pool = cards_of()
    passed = pool.submit(GOOD).result().verdict
    assert (passed.evidence, passed.memory.too_large, passed.too_large) == ("matched", True, False)
    refused = pool.submit(REFUSED).result().verdict
    assert (refused.kind, refused.too_large) == ("runtime_error", False)
    machine.switch("full")
    full = pool.submit(GOOD).result().verdict
    assert (full.kind, full.too_large, full.bytes_wanted) == ("out_of_memory", True, 4096)


def test_ttnn_that_cannot_be_counted_is_a_fault_and_no_verdict(machine, cards_of):
    (machine.root / "ttnn").write_text(ttnn(function("main", ["tensor<32x32xmxfp4, #new>"], "return")))
    with pytest.raises(
        ToolError, match=r"does not know the type tensor<32x32xmxfp4, #new> .* fault of ttchop"
    ):
        cards_of().submit(GOOD).result()


SHARDED = sharded(
    ["4x8/1xf32"],
    "4x8xf32",
    "%r = stablehlo.negate %a0 : tensor<4x8xf32>",
    depth="run",
    tolerance=Tolerance(0.99, None),
)


@pytest.fixture
def p300_of(machine, pool_of):
    for number, address in enumerate([FIRST, SECOND, "0000:81:00.0"]):
        machine.add_card(number, address, board="p300a")
    return lambda **fields: pool_of(plugin=str(machine.plugin), machine="p300", **fields)


def test_a_machine_takes_as_many_cards_as_it_has_and_none_while_it_waits(machine, p300_of):
    other = CardLock(visible_cards({})[1])
    assert other.take()
    both = CardLock(*visible_cards({})[:2])
    assert not both.take() and is_free(0)
    pool = p300_of()
    future = pool.submit(SHARDED)
    assert not wait([future], 0.5).done and not machine.journal()
    other.release()
    verdict = future.result().verdict
    assert (verdict.evidence, verdict.result_specs) == ("matched", (((), (1,)),))
    assert [is_free(number) for number in range(3)] == [False, False, True]
    assert machine.journal()[:3] == [(event, f"{FIRST},{SECOND}") for event in ("open", "check", "run")]


def test_cards_that_make_no_mesh_give_no_verdict(machine, p300_of):
    machine.switch("unlinked")
    with pytest.raises(ToolError, match="the mesh has 2 chips, and the plugin found 1"):
        p300_of().submit(SHARDED).result()


def test_too_few_cards_for_a_machine(machine, store):
    def target(**fields):
        return resolve(Options(plugin=str(machine.plugin), **fields), store)

    machine.add_card(0, FIRST)
    machine.add_card(1, SECOND, "0x401e", "n300")
    assert [target(machine=name).name for name in ("p150", "p300", "n300")] == ["device", "mock", "device"]
    with pytest.raises(ToolError, match=r"p300 has 2 chips, which is more than this machine has in card 0"):
        target(machine="p300", target="device")
    on_cards = target(machine="n300")
    assert "never met a card" in backend_of(on_cards.info).notes(on_cards)[0]
    for name in ("device", "mock", "cpu"):  # so they share their verdicts
        assert target(machine="p150", target=name) == target(arch="blackhole", target=name)
