"""Addresses, and the target of a machine that has no card. None of this starts Ray."""

import socket
import subprocess
import sys

import pytest
from msgspec.structs import replace

from ttchop.errors import InputError, ToolError
from ttchop.pools.pool import open_pool
from ttchop.pools.ray import connection
from ttchop.pools.ray.fingerprint import differences, fingerprint
from ttchop.pools.ray.messages import NodeTarget
from ttchop.pools.ray.target import choose
from ttchop.records.targets import Machine, Target

OURS = Target(
    name="mock", arch="blackhole", plugin="/ours.so", label="", parts={"plugin": "p", "descriptor": "d"}
)


def node_target(node, arch="blackhole", **parts):
    parts = {"plugin": "p", "firmware": "19"} | parts
    return NodeTarget(node, replace(OURS, name="device", arch=arch, plugin="/theirs.so", parts=parts))


@pytest.fixture
def deaf():
    """The address of a port that is ours, and where nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


@pytest.mark.parametrize(
    "address", ["", "local", "auto", "127.0.0.1", "ray://127.0.0.1:1", "127.0.0.1:99999"]
)
def test_an_address_is_a_host_and_a_port(store, address):
    with pytest.raises(InputError, match="HOST:PORT"):
        open_pool(OURS, Machine(ray=address), store, True)


def test_an_address_where_nothing_listens(store, deaf):
    with pytest.raises(ToolError, match=f"no Ray cluster answers at {deaf}: .*refused"):
        open_pool(OURS, Machine(ray=deaf), store, True)


def test_without_ray_the_error_names_the_extra(store, deaf, monkeypatch):
    monkeypatch.setattr(connection, "distribution", lambda name: None)
    with pytest.raises(ToolError, match=r"pip install 'ttchop\[ray\]'"):
        open_pool(OURS, Machine(ray=deaf), store, True)


def test_cards_cannot_be_named(store, deaf):
    with pytest.raises(InputError, match="hands out the cards"):
        open_pool(OURS, Machine(ray=deaf, devices=("0",)), store, True)


def test_the_command_loads_no_ray_and_a_card_no_torch():
    modules = "ttchop.pools.ray.pool, ttchop.pools.ray.target, ttchop.pools.ray.worker.actor"
    code = f"import sys, {modules}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"ray", "torch", "jax"} & set(loaded.split())


def test_a_fingerprint_is_content_and_not_place():
    assert fingerprint(replace(OURS, plugin="/elsewhere.so")) == fingerprint(OURS)
    other = replace(OURS, arch="wormhole", parts={"plugin": "q", "descriptor": "d", "$TT_X": "1"})
    assert differences(fingerprint(OURS), fingerprint(other)) == (
        "$TT_X is 1 there and absent here; arch is wormhole there and blackhole here; "
        "plugin is q there and p here"
    )


def test_the_target_is_that_of_most_cards_with_our_software():
    node_targets = (
        [node_target("a", firmware="18")] * 3
        + [node_target("b"), node_target("c")] * 2
        + [node_target("d", plugin="old")] * 8
    )
    for order in (node_targets, node_targets[::-1]):
        assert choose(OURS, order, None) == replace(node_target("b").target, plugin="/ours.so")


def test_an_architecture_that_is_asked_for_wins_over_numbers():
    assert (
        choose(OURS, [node_target("a"), node_target("a"), node_target("b", "wormhole")], "wormhole").arch
        == "wormhole"
    )


def test_each_unusable_node_is_explained():
    node_targets = [node_target("a", plugin="old")] * 2 + [
        node_target("b", **{"$TT_X": "1"}),
        NodeTarget("c", problem="no card"),
    ]
    with pytest.raises(ToolError) as caught:
        choose(OURS, node_targets, None)
    assert str(caught.value).splitlines()[1:] == [
        "  node a: plugin is old there and p here",
        "  node b: $TT_X is 1 there and absent here",
        "  node c: no card",
    ]
