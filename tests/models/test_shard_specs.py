"""Where a sharding comes from, and what is refused. The models are loaded here, and never run."""

import json
import sys

import pytest

from tests.engine.project import module
from tests.models.tt_models import MIXTURE
from ttchop.cli.build import plan_build
from ttchop.cli.flags import quick_flags
from ttchop.errors import InputError
from ttchop.records.machines import chips_of
from ttchop.targets.machine_choice import sharding_request

pytestmark = pytest.mark.slow

ROWS, COLUMNS, WHOLE = ((1,), ()), ((), (1,)), ()  # a matrix's dimension that the second axis splits
NET = module(
    "x, mask=None: self.down(self.up(x))",
    init="self.up, self.down = nn.Linear(8, 12), nn.Linear(12, 8); self.table = torch.ones(8)",
    inputs="torch.randn(4, 8)",
)
TEXT = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 64}
TEXT |= {"num_attention_heads": 8, "num_key_value_heads": 4, "pad_token_id": 0}
LLAMA = TEXT | {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
PHI = TEXT | {"model_type": "phi3", "architectures": ["Phi3ForCausalLM"]}
LAYER = "model.layers.0"


@pytest.fixture
def sharded(project, monkeypatch, tt_helpers):
    """Returns a function that loads and shards a model file's text or a config, as a worker does."""
    from torch_xla.distributed.spmd import xla_sharding

    from ttchop.frontends.worker.load import chips
    from ttchop.frontends.worker.load.choice import load_named
    from ttchop.frontends.worker.load.shard_specs import shard

    monkeypatch.chdir(project.path)
    monkeypatch.setenv("USE_HUB_KERNELS", "NO")  # a load sets all these, and later tests must not see that
    for holder, name in ((chips, "_chips"), (xla_sharding, "_GLOBAL_MESH"), (sys, "argv"), (sys, "path")):
        monkeypatch.setattr(holder, name, list(sys.path) if name == "path" else getattr(holder, name))

    def load(model, flags="--machine qb2-blackhole"):
        place = f"model{len(list(project.path.iterdir()))}"
        if isinstance(model, dict):
            project.write(f"{place}/config.json", json.dumps(model))
            flags += " --no-weights"
        else:
            project.write(place := f"{place}.py", model)
        spec = plan_build(quick_flags([place, *flags.split()]))[0].specs[0]
        chips.offer_chips(chips_of(spec.options.machine))
        load.loaded, recipe = load_named(spec)
        return shard(load.loaded, recipe, sharding_request(spec.options))

    return load


def split(model):
    return {one.name: one.spec for one in model.specs.values() if one.spec}


def with_specs(specs, mesh=None, parameters="m", function="load_shard_spec"):
    config = f"def get_mesh_config(n):\n    return {mesh}\n" if mesh else ""
    return f"{NET}\n{config}def {function}({parameters}):\n    return {specs}\n"


# The model's own functions

UP = '{m.up.weight: ("model", None)}'


@pytest.mark.parametrize(
    ("mesh", "specs", "flags", "shape", "axes", "spec"),
    [
        (None, UP, "", (1, 4), ("batch", "model"), ROWS),
        ("None, ()", UP, "--no-weights --dtype bf16", (1, 4), ("batch", "model"), ROWS),
        ('(2, n // 2), ("model", "x")', UP, "", (2, 2), ("model", "x"), ((0,), ())),
        ('(1, n), (None, "model")', UP, "--mesh 2x2", (2, 2), (None, "model"), ROWS),
        ('(n,), ("model",)', "{m.up.weight: (None, 0)}", "", (1, 4), (None, "model"), COLUMNS),
        (None, '{m.up.weight: [("model", "batch"), None]}', "--mesh 2x2", (2, 2), None, ((1, 0), ())),
        (None, '{m.up.weight: ("model", "batch")}', "", (1, 4), None, ROWS),
    ],
)
def test_the_mesh_is_the_flags_or_the_models_or_the_usual_one(sharded, mesh, specs, flags, shape, axes, spec):
    model = sharded(with_specs(specs, mesh), f"--machine qb2-blackhole {flags}")
    assert (model.sharding.mesh, model.sharding.axes) == (shape, axes or ("batch", "model"))
    assert (split(model), model.notes) == ({"up.weight": spec}, ())


@pytest.mark.parametrize(
    ("mesh", "specs", "said"),
    [
        ('(n, 1), ("model", "x")', UP, "asks for the mesh 4x1, which qb2-blackhole lacks.\n.*--mesh 2x2"),
        ('(1, 2, 2), ("a", "b", "c")', UP, "one or two axes"),
        ('(2, 2), ("a", "a")', UP, "a name of its own"),
        ("1 / 0", UP, r"(?s)get_mesh_config\(\) failed.*ZeroDivisionError"),
        (None, "m.absent", r"(?s)load_shard_spec\(\) failed.*absent"),
        (None, "[m.up.weight]", "returned a list"),
        (None, '{m.up.weight: "model"}', "up.weight must be a tuple"),
        (None, '{m.up.weight: ("tp", None)}', "up.weight, .* names the axis 'tp', which the mesh lacks"),
        (None, "{m.up.weight: (2, None)}", "names the axis 2"),
        (None, '{m.up.weight: ("model", "model")}', "up.weight, .* uses the axis 'model' twice"),
        (None, '{m.up.bias: ("model", None)}', r"up.bias, .* each dimension of its shape \(12,\)"),
        (None, '{m.up.weight.T: ("model", None)}', r"shape \(8, 12\), which is no parameter"),
        (None, '{m.table: ("model",)}', "is no parameter, buffer or input"),
        (None, '{"up.weight": ("model", None)}', "'str'.* is no parameter"),
    ],
)
def test_a_sharding_that_cannot_hold_is_refused(sharded, mesh, specs, said):
    with pytest.raises(InputError, match=said):
        sharded(with_specs(specs, mesh))


def test_a_dimension_that_does_not_divide_comes_with_the_meshes_that_would_do(sharded):
    with pytest.raises(InputError) as refusal:
        sharded(with_specs(UP), "--machine lb-blackhole")
    problem, here, *elsewhere = str(refusal.value).splitlines()
    assert "up.weight has the shape (12, 8)" in problem and "dimension 0 does not divide into 8" in problem
    assert here.startswith("On lb-blackhole, --mesh 2x4 would do.")
    assert "  --machine galaxy-bh --mesh 8x4" in elsewhere
    assert split(sharded(with_specs(UP), "--machine galaxy-bh --mesh 8x4")) == {"up.weight": ROWS}


def test_specs_that_are_unused_or_empty_get_a_note(sharded):
    assert "for one chip does not use" in sharded(with_specs("1 / 0"), "").notes[0]
    assert "split nothing" in sharded(with_specs("None")).notes[0]
    assert sharded(NET, "").notes == ()


def test_each_form_of_the_function_gets_what_the_runner_gives_it(sharded):
    inputs = '{args[0]: ("model", None)}'
    assert split(sharded(with_specs(inputs, parameters="args, kwargs"))) == {"the input 0": ROWS}
    assert len(split(sharded(with_specs(f"{inputs} | {UP}", parameters="m, args, kwargs")))) == 2
    specs = '{m.up.weight: ("model", batch_axis if strategy == "fsdp" else None)}'
    model, flags = (
        with_specs(specs, parameters="m, strategy, batch_axis"),
        "--machine qb2-blackhole --mesh 2x2",
    )
    assert split(sharded(model, flags)) == {"up.weight": ((1,), (0,))}
    assert split(sharded(model, f"{flags} --arg strategy=megatron")) == {"up.weight": ROWS}
    both = sharded(model, f"{flags} --arg batch_axis=data")
    assert (both.sharding.axes, split(both)["the input 0"]) == (("data", "model"), ((0,), ()))


def test_a_parametrized_weight_gives_its_spec_to_its_original(sharded):
    load = "m = Net(); apply_weight_dtype_overrides(m, {'up.weight': 'bfp_bf8'}); return m"
    model = "from tt_torch import apply_weight_dtype_overrides\n" + with_specs(UP).replace(
        "return Net()", load
    )
    assert split(sharded(model)) == {"up.parametrizations.weight.original": ROWS}


@pytest.mark.parametrize(
    ("specs", "said"),
    [('{m.up: ("tp", None)}', "the output of up, .* lacks"), ("{nn.ReLU(): None}", "no module of the model")],
)
def test_a_bad_spec_of_an_output_is_refused(sharded, specs, said):
    with pytest.raises(InputError, match=said):
        sharded(with_specs(specs, function="load_activation_shard_spec"))


def test_a_loader_has_no_specs_if_only_its_base_class_has_the_methods(sharded):
    loader = """import torch
class ForgeModel:
    def load_shard_spec(self, model): ...
class ModelLoader(ForgeModel):
    def __init__(self, variant): ...
    def load_model(self): return torch.nn.Linear(8, 8)
    def load_inputs(self): return torch.ones(8)\n"""
    with pytest.raises(InputError, match=r"no load_shard_spec.*--parallel data.*leave out --machine"):
        sharded(loader)
    own = '    def load_shard_spec(self, model): return {model.weight: ("model", None)}'
    assert split(sharded(loader + own)) == {"weight": ROWS}


# Data parallel


def test_data_parallel_repeats_each_input_and_wins_over_specs(sharded):
    inputs = "{'x': torch.arange(2.0)[:, None].expand(2, 8), 'mask': torch.ones(3)}"
    model = sharded(
        with_specs("1 / 0").replace("torch.randn(4, 8)", inputs), "--machine p300 --parallel data"
    )
    assert (model.sharding.mesh, model.sharding.axes) == ((1, 2), ("model", "data"))
    assert split(model) == {"the input x": ROWS, "the input mask": ROWS}
    given = sharded.loaded.kwargs
    assert (given["x"][:, 0].tolist(), given["mask"].shape) == ([0, 0, 1, 1], (2, 3))
    with pytest.raises(InputError, match="it takes none"):
        sharded(NET.replace("torch.randn(4, 8)", "([torch.ones(8)],)"), "--machine p300 --parallel data")


# transformers' plan


def test_the_plan_splits_the_layers_the_head_and_the_cache_by_heads(sharded):
    found = split(sharded(LLAMA, "--machine p300 --phase decode --arg seq=4"))
    cache = {f"the input cache.layers[0].{name}": ((), (1,), (), ()) for name in ("keys", "values")}
    rows = ("self_attn.q", "self_attn.k", "self_attn.v", "mlp.gate", "mlp.up")
    layer = dict.fromkeys(rows, ROWS) | dict.fromkeys(("self_attn.o", "mlp.down"), COLUMNS)
    assert found == cache | {"lm_head.weight": ROWS} | {
        f"{LAYER}.{k}_proj.weight": v for k, v in layer.items()
    }
    assert not any(one._forward_hooks for one in sharded.loaded.model.modules())  # one chip's export serves


def test_a_head_stays_whole_if_it_is_tied_or_does_not_divide(sharded):
    assert not any(
        "embed" in name or "head" in name for name in split(sharded(LLAMA | {"tie_word_embeddings": True}))
    )
    odd = sharded(LLAMA | {"vocab_size": 62})
    assert odd.sharding.mesh == (1, 4) and "lm_head.weight" not in split(odd)
    assert odd.notes[0].startswith("lm_head.weight has the shape (62, 64)")


def test_the_plan_takes_the_first_mesh_that_divides_the_key_value_heads(sharded):
    assert sharded(LLAMA, "--machine lb-blackhole").sharding.mesh == (2, 4)
    with pytest.raises(
        InputError, match=r"(?s)k_proj has 2 heads.*give --mesh 1x8.*No mesh.*p300 --mesh 1x2"
    ):
        sharded(LLAMA | {"num_key_value_heads": 2}, "--machine lb-blackhole")
    forced = split(sharded(LLAMA, "--machine lb-blackhole --mesh 1x8 --phase decode --arg seq=4"))
    assert f"{LAYER}.self_attn.k_proj.weight" in forced and not any("input" in name for name in forced)


def test_a_gathered_output_gets_a_constraint(sharded):
    sharded(PHI)
    hooked = [path for path, one in sharded.loaded.model.named_modules() if one._forward_hooks]
    assert hooked == [f"{LAYER}.self_attn.qkv_proj", f"{LAYER}.mlp.gate_up_proj"]


def test_every_style_of_transformers_is_known_and_any_other_is_refused(sharded, monkeypatch):
    from transformers import LlamaConfig
    from transformers.distributed.tensor_parallel import ALL_PARALLEL_STYLES

    from ttchop.frontends.worker.load.shard_plan import _STYLES

    assert set(ALL_PARALLEL_STYLES) <= set(_STYLES)
    monkeypatch.setattr(LlamaConfig, "base_model_tp_plan", {"layers.*.mlp.up_proj": "diagonal"})
    with pytest.raises(InputError, match=f"{LAYER}.mlp.up_proj the style 'diagonal'"):
        sharded(LLAMA)
    with pytest.raises(InputError, match="no plan that splits BertModel"):
        sharded(TEXT | {"model_type": "bert"})


@pytest.mark.parametrize(("backend", "axes"), [("tt_dense", (1,)), ("tt_moe", (0, 1))])
def test_experts_are_split_as_their_backend_needs(sharded, backend, axes):
    found = split(
        sharded(MIXTURE, f"--machine qb2-blackhole --mesh 2x2 --arg layers=1 --arg experts={backend}")
    )
    experts = {name.rpartition(".")[2]: spec[0] for name, spec in found.items() if ".experts." in name}
    assert experts == dict.fromkeys(
        ("gate_up_proj", "gate_up_proj_bias", "down_proj", "down_proj_bias"), axes
    )


@pytest.mark.parametrize(("mesh", "tokens"), [((1, 2), 64), ((2, 2), 5)])
def test_dispatched_experts_compute_what_transformers_does(sharded, mesh, tokens):
    import torch
    from transformers import GptOssConfig
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
    from tt_torch.moe_backend import tt_experts_forward

    from ttchop.frontends.worker.load import chips

    experts = GptOssExperts(GptOssConfig(**MIXTURE, experts_implementation="eager"))
    for weight in experts.parameters():
        torch.nn.init.normal_(weight, std=0.2)
    chips.offer_chips(mesh[0] * mesh[1])
    chips.offer_mesh(mesh, ("batch", "model"))
    rows, (shares, choices) = torch.randn(tokens, 32), torch.rand(tokens, 4).topk(2)
    with torch.no_grad():
        found = tt_experts_forward(experts, rows, choices, shares)
        torch.testing.assert_close(found, experts(rows, choices, shares), atol=1e-4, rtol=1e-4)
