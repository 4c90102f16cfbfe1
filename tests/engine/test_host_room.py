"""A model that cannot fit the host is refused by name, before its memory is taken."""

import pytest

from tests.engine.project import failures, module

pytestmark = pytest.mark.slow

LAYERS = "self.layers = nn.Sequential(*(nn.Linear(4096, 4096, bias=False) for _ in range({})))"
WIDE = "torch.randn(1, 4096)"
BY_ARGUMENT = module("x: x.tanh()", inputs="torch.randn(batch, 4096)").replace("inputs()", "inputs(batch=1)")
KEPT = "x: torch.stack([x.expand(4096, 4096) + n for n in range(100)]).sum()"
LOG = "open(__file__ + '.log', 'a').write('x')"
REFUSED = {
    "weights": (module("x: self.layers(x)", LAYERS.format(100), inputs=WIDE), {}, "its weights take 6.2 GiB"),
    "inputs": (BY_ARGUMENT, {"args.batch": 10**7}, "Lower --arg batch=10000000"),
    "activations": (module(KEPT, inputs=WIDE), {}, "the forward pass on x (float32[1x4096])"),
}


@pytest.fixture(scope="module")
def results(shared):
    shared.env["TTCHOP_MEMORY"] = "4GiB"
    for name, (source, options, _) in REFUSED.items():
        shared.add(name, source, **options)
        shared.add(f"{name}_spared", source, no_weights=True, root_only=True, **options)
    shared.add("fits", module("x: self.layers(x)", f"{LAYERS.format(6)}\n{LOG}", inputs=WIDE))
    return shared.build("--jobs", "1", code=2)["models"]


@pytest.mark.parametrize("name", REFUSED)
def test_the_refusal_names_what_does_not_fit_and_the_way_out(results, name):
    for words in ("TTCHOP_MEMORY allows 4.0 GiB", REFUSED[name][2], "--no-weights"):
        assert words in results[name]["error"]


def test_the_way_out_gives_a_verdict(results):
    assert results["weights_spared"]["passed"] and results["activations_spared"]["passed"]
    assert {kind for kind, _ in failures(results["inputs_spared"])} == {"out_of_memory"}


def test_a_rehearsal_of_a_load_that_fits_leaves_no_trace(shared, results):
    assert results["fits"]["passed"]
    assert (shared.path / "fits/model.py.log").read_text() == "x"
