"""Who gets which job when cards fail, with scripted events."""

import random

import pytest

from ttchop.errors import InputError, ToolError
from ttchop.pools.ray.messages import CardLost, CardRequested, Done, Failed, Heartbeat, Ready
from ttchop.pools.ray.scheduler import ClusterScheduler, QueuedJob
from ttchop.records.job import Result
from ttchop.records.verdict import Verdict
from ttchop.targets.runner import CANARY

PASSED = Result(verdict=Verdict(stage="ran", evidence="ran"))


class Bench:
    def __init__(self, ready, opening=0):
        self.sent, self.warnings, self.now = [], [], 0
        self.scheduler = ClusterScheduler(
            lambda assigned: self.sent.append(assigned.card), self.warnings.append, lambda: self.now
        )
        self.deliver(*(CardRequested(card, f"n{card}") for card in range(ready + opening)), Heartbeat())
        self.deliver(*map(Ready, range(ready)))

    def deliver(self, *events):
        for event in events:
            self.scheduler.handle(event)

    def add(self):
        queued = QueuedJob(CANARY)
        self.scheduler.add(queued)
        return queued.future

    def wait(self, seconds):
        self.now += seconds
        self.deliver(Heartbeat())


def test_a_card_has_one_job_at_a_time_and_a_cancelled_job_is_never_sent():
    bench = Bench(2)
    futures = [bench.add() for _ in range(4)]
    assert bench.sent == [0, 1]
    assert futures[2].cancel()
    bench.deliver(Done(1, PASSED), Done(1, PASSED))
    assert bench.sent == [0, 1, 1]
    assert [future.done() for future in futures] == [False, True, True, True]


@pytest.mark.parametrize(
    "event", [CardLost(0, "lost", working=True), CardLost(0, "lost"), Failed(0, "disk full")]
)
def test_a_job_without_a_verdict_goes_elsewhere_before_new_ones(event):
    bench = Bench(2)
    first, _, _, last = (bench.add() for _ in range(4))
    bench.deliver(event, Done(1, PASSED), Done(1, PASSED))
    assert first.result(0) == PASSED
    assert not last.done()


def test_a_job_that_ends_three_cards_is_not_given_a_fourth():
    bench = Bench(4)
    future = bench.add()
    bench.deliver(*(CardLost(card, "out of memory", working=True) for card in range(3)))
    with pytest.raises(ToolError, match=r"3 cards in turn gave no verdict on stablehlo\.add.*out of memory"):
        future.result(0)
    assert bench.sent == [0, 1, 2]


def test_cards_that_were_lost_while_idle_do_not_count_against_a_job():
    bench = Bench(9)
    future = bench.add()
    bench.deliver(*(CardLost(card, "lost") for card in range(8)), Done(8, PASSED))
    assert future.result(0) == PASSED


def test_bad_input_is_not_tried_again():
    bench = Bench(2)
    future = bench.add()
    bench.deliver(Failed(0, "no such option", bad_input=True))
    assert isinstance(future.exception(0), InputError)
    assert bench.sent == [0]


def test_a_fault_waits_a_while_for_a_second_card():
    bench = Bench(1, opening=1)
    future = bench.add()
    bench.deliver(Failed(0, "disk full"))
    bench.wait(59)
    assert not future.done()
    bench.wait(2)
    assert str(future.exception(0)) == "disk full"


def test_a_card_that_fails_where_others_do_not_is_dropped():
    bench = Bench(2)
    for _ in range(3):
        bench.add()
        bench.deliver(Failed(0, "wedged"), Done(1, PASSED))
    bench.add()
    assert bench.sent == [0, 1] * 3 + [1]
    assert bench.warnings == ["a card of node n0 gets no more work, as it fails where others do not: wedged"]


def test_with_every_card_gone_the_error_gives_each_node_s_reason():
    bench = Bench(1, opening=1)
    futures = [bench.add(), bench.add()]
    bench.deliver(
        CardLost(1, "n1 is refused"),
        CardRequested(2, "n0"),
        CardLost(0, "n0 was lost", True),
        CardLost(2, "n0 is dead"),
    )
    expected = "no card of the Ray cluster can be used:\n  n1 is refused\n  n0 was lost"
    assert [str(future.exception(0)) for future in futures] == [expected] * 2
    assert bench.warnings == ["n1 is refused", "n0 was lost"]


def test_a_cluster_without_cards_says_how_to_declare_them():
    assert "--resources" in str(Bench(0).add().exception(0))


def test_the_wait_for_taken_cards_is_bounded_and_begins_with_the_job():
    bench = Bench(0, opening=2)
    bench.wait(5000)
    future = bench.add()
    bench.wait(599)
    assert not future.done()
    bench.wait(2)
    assert "came free in 600 s" in str(future.exception(0))


@pytest.mark.parametrize("seed", range(30))
def test_every_job_ends_whatever_the_cards_do(seed):
    chance, bench = random.Random(seed), Bench(6)
    futures = [bench.add() for _ in range(40)]
    verdicts = 0
    while bench.sent:
        assert len(set(bench.sent)) == len(bench.sent)
        card = bench.sent.pop(chance.randrange(len(bench.sent)))
        events = [Done(card, PASSED), Failed(card, "fault"), CardLost(card, "lost", chance.random() < 0.5)]
        [event] = chance.choices(events, [6, 3, 1])
        verdicts += isinstance(event, Done)
        bench.deliver(event)
    assert sum(future.exception(0) is None for future in futures) == verdicts
