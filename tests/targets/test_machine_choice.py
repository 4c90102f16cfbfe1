"""What --machine, --mesh and --parallel take, and what they say to the rest."""

import pytest

from ttchop.errors import InputError
from ttchop.records.options import Options
from ttchop.records.sharding import ShardingRequest
from ttchop.targets.machine_choice import sharding_request, with_arch_of_machine


@pytest.mark.parametrize("mesh", ["2x4", "2X4", " 2 x 4 ", "2,4", "2×4"])
def test_a_mesh_may_be_typed_in_several_ways(mesh):
    options = Options(machine="n300-llmbox", mesh=mesh, parallel="tensor")
    assert sharding_request(options) == ShardingRequest("n300-llmbox", (2, 4), "tensor")
    assert with_arch_of_machine(options).arch == "wormhole"


def test_a_machine_of_one_chip_only_chooses_the_chip():
    options = Options(machine="n150", mesh="1x1", all_modules=True)
    assert (sharding_request(options), with_arch_of_machine(options).arch) == (None, "wormhole")


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        (
            {"machine": "p300", "mesh": "2x1"},
            "no mesh 2x1, as the compiler does not support it. It takes 1x2.$",
        ),
        ({"machine": "lb-blackhole", "mesh": "4x2"}, "does not support it. It takes 1x8 or 2x4.$"),
        ({"machine": "qb2-blackhole", "mesh": "1x3"}, "as it has 4 chips. It takes 1x4 or 2x2.$"),
        ({"machine": "p150", "mesh": "1x2"}, "it has 1 chip. .* For 1x2, give --machine n300 or p300.$"),
        ({"machine": "p300", "mesh": "two"}, "as in 2x4, and not 'two'"),
        ({"machine": "p300", "mesh": ""}, "as in 2x4"),
        ({"mesh": "2x2"}, "--mesh needs a --machine. For 2x2, give --machine qb2-blackhole"),
        ({"parallel": "data"}, "--parallel needs a --machine with several chips: n300, p300"),
        ({"machine": "n300", "arch": "blackhole"}, "n300 has wormhole chips"),
        ({"machine": "n300", "all_modules": True}, "--all-modules does not go with --machine n300"),
        ({"machine": "n300", "system_desc": "a"}, "--system-desc does not go with --machine n300"),
    ],
)
def test_a_choice_that_cannot_work_is_refused_with_one_that_can(given, complaint):
    with pytest.raises(InputError, match=complaint):
        with_arch_of_machine(Options(**given))
