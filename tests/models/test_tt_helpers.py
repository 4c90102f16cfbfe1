"""Our own `tt_torch`: what it computes, and how a build treats a model that uses it."""

import importlib
import json
from types import SimpleNamespace

import pytest

from tests.engine.project import failures, install, module, work
from tests.models.tt_models import CALLS, MIXTURE, NARROW, SLIDING_LOADER, STACK, TENSORS, calling
from ttchop.errors import ToolError

pytestmark = pytest.mark.slow

COMPILE = ("--target", "mock", "--depth", "compile", "--root-only")


@pytest.fixture(scope="module")
def torch(tt_helpers):
    importlib.import_module("tt_torch")
    return importlib.import_module("torch")


@pytest.fixture
def given(torch):
    names = {"torch": torch}
    exec(TENSORS, names)
    return {name: one.float() if one.is_floating_point() else one for name, one in names["tensors"]().items()}


# On the CPU


def whole(pages, table):
    """Each user's cache, put together block by block."""
    import torch

    return torch.stack([torch.cat([pages[block] for block in row], dim=1) for row in table])


def attend(query, key, value, last, scale=64**-0.5):
    """One user's attention. Query `n` sees the keys up to `last + n`."""
    import torch

    key, value = (one.repeat_interleave(len(query) // len(one), 0) for one in (key, value))
    rows = []
    for row in range(query.shape[1]):
        seen = slice(last + row + 1)
        rows.append((query[:, row, None] @ key[:, seen].mT * scale).softmax(-1) @ value[:, seen])
    return torch.cat(rows, dim=1)


def test_a_cache_op_changes_its_places_and_no_others(torch, given):
    tt, t = torch.ops.tt, SimpleNamespace(**given)
    wanted = t.cache.clone()
    wanted[:, :, 1] = t.token[:, :, 0]
    assert torch.equal(tt.update_cache(t.cache, t.token, t.one, 0), wanted)
    assert torch.equal(tt.fill_cache(t.cache, t.tokens, 0), torch.cat([t.tokens, t.cache[:, :, 32:]], 2))

    wanted = whole(t.pages, t.table)
    wanted[0, :, 5], wanted[1, :, 40] = t.rows[0]
    assert torch.equal(whole(tt.paged_update_cache(t.pages, t.rows, t.places, t.table), t.table), wanted)
    wanted = whole(t.pages, t.table)
    wanted[1, :, :50] = t.cache[0, :, :50]
    assert torch.equal(
        whole(tt.paged_fill_cache(t.pages, t.cache[:1, :, :50], t.table, t.one), t.table), wanted
    )


def test_each_attention_sees_the_keys_up_to_its_position(torch, given):
    tt, t = torch.ops.tt, SimpleNamespace(**given)
    keys, steps, chunk = whole(t.pages, t.table), t.step[0, :, :, None], t.query[:, :, :32]

    def check(found, queries, key, value, lasts):
        wanted = torch.stack([attend(*one) for one in zip(queries, key, value, lasts, strict=True)])
        torch.testing.assert_close(found.reshape(wanted.shape), wanted)

    check(tt.scaled_dot_product_attention(t.query, t.cache, -t.cache), t.query, t.cache, -t.cache, (0, 0))
    check(tt.flash_mla_prefill(t.query, t.cache, 32), t.query, t.cache, t.cache[..., :32], (0, 0))
    found = tt.scaled_dot_product_attention_decode(t.step, t.cache, -t.cache, t.places)
    check(found, steps, t.cache, -t.cache, (5, 40))
    found = tt.paged_scaled_dot_product_attention_decode(
        t.step, t.pages, -t.pages, t.table, True, None, t.places
    )
    check(found, steps, keys, -keys, (5, 40))
    found = tt.paged_flash_mla_decode(t.step, t.pages, 32, t.table, cur_pos_tensor=t.places)
    check(found, steps, keys, keys[..., :32], (5, 40))
    found = tt.chunked_scaled_dot_product_attention(chunk, t.pages, -t.pages, t.table, t.start)
    check(found, chunk, keys, -keys, (32, 32))


@pytest.mark.parametrize("op", CALLS)
def test_an_op_without_values_gives_the_same_shape(torch, given, op):
    call = f"torch.ops.tt.{op}({CALLS[op]})"
    on_meta = {name: one.to("meta") for name, one in given.items()}
    assert eval(call, {"torch": torch}, on_meta).shape == eval(call, {"torch": torch}, given).shape


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("call", "said"),
    [
        ("update_cache(cache, token, one)", "batch_offset=0"),
        ("update_cache(cache, tokens, one, 0)", "one token"),
        ("scaled_dot_product_attention(query[:, :, :8], cache, cache)", "a multiple of 32 tokens, not 8"),
        ("scaled_dot_product_attention(query, cache, cache, mask)", "is_causal=False with a mask"),
        ("paged_flash_mla_decode(step, pages, 32, table)", "positions and no mask"),
        ("weight_dtype_override(cache, 'int4')", "not 'int4'"),
    ],
)
def test_an_op_refuses_what_the_chip_cannot_take(torch, given, device, call, said):
    with pytest.raises(ValueError, match=said):
        eval(f"tt.{call}", {"tt": torch.ops.tt}, {name: one.to(device) for name, one in given.items()})


@pytest.mark.parametrize("kind", ["gpt_oss", "mixtral"])
def test_dense_experts_compute_what_the_models_own_do(torch, kind):
    import transformers
    from tt_torch import TT_DENSE_EXPERTS_BACKEND_NAME

    config = transformers.AutoConfig.for_model(**MIXTURE | {"model_type": kind})
    model = transformers.AutoModel.from_config(config, experts_implementation=TT_DENSE_EXPERTS_BACKEND_NAME)
    experts = model.layers[0].mlp.experts
    for weight in experts.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    call = torch.randn(8, 32), *torch.rand(8, 4).topk(2)[::-1]
    dense = experts(*call)
    model.set_experts_implementation("eager")
    torch.testing.assert_close(dense, experts(*call))


@pytest.mark.parametrize("lengths", [(5, 1, 1, 1, 1), (12,), (3, 4)])
def test_the_sliding_cache_and_mask_give_the_logits_of_the_whole_sequence(torch, monkeypatch, lengths):
    from transformers.models.mistral import modeling_mistral as home
    from tt_torch.transformers_overrides import override_model_sliding_window_causal_mask

    names = {}
    exec(SLIDING_LOADER, names)
    loader = names["ModelLoader"]()
    model, inputs = loader.load_model().eval(), loader.load_inputs(sum(lengths))
    ids = inputs.pop("input_ids")
    wanted = model(ids, use_cache=False).logits
    monkeypatch.setattr(home, "create_sliding_window_causal_mask", None)  # so that it is put back
    override_model_sliding_window_causal_mask(model)
    torch.testing.assert_close(model(ids, use_cache=False).logits, wanted)
    found = []
    with torch.no_grad():
        for part, places in zip(ids.split(lengths, 1), torch.arange(ids.numel()).split(lengths), strict=True):
            found.append(model(part, position_ids=places[None], **inputs).logits)
    torch.testing.assert_close(torch.cat(found, 1), wanted)


def test_weight_dtypes_are_chosen_by_pattern_and_can_be_removed(torch, tmp_path):
    from tt_torch import apply_weight_dtype_overrides, remove_weight_dtype_overrides

    model, x = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)), torch.ones(4)
    before = model(x)
    (tmp_path / "dtypes.json").write_text('{"default": "bfp_bf8", "1.w*": "bf16", "absent": "bf16"}')
    with pytest.warns(UserWarning, match="matches 'absent'"):
        applied = apply_weight_dtype_overrides(model, tmp_path / "dtypes.json")
    assert applied == [("0.weight", "bfp_bf8"), ("1.weight", "bf16")]
    assert torch.equal(model(x), before)
    assert remove_weight_dtype_overrides(model) == 2
    assert {name for name, _ in model[0].named_parameters()} == {"weight", "bias"}


@pytest.mark.parametrize(
    ("code", "named"),
    [
        ("from tt_torch.sparse_mlp import enable_sparse_mlp as f; f(1)", "sparse_mlp.enable_sparse_mlp"),
        ("from tt_torch import codegen_py as f; f()", "tt_torch.codegen_py"),
        ("import tt_torch.composite_ops", "tt_torch.composite_ops"),
        ("torch.ops.tt.sampling()", "torch.ops.tt.sampling"),
    ],
)
def test_what_is_left_out_is_named_when_it_is_used(torch, code, named):
    from tt_torch.sparse_mlp import A2aSparseMLPWithSharedExperts

    assert not isinstance(torch.nn.ReLU(), A2aSparseMLPWithSharedExperts)
    with pytest.raises(ToolError, match=f"{named} is not in ttchop's own version"):
        exec(code, {"torch": torch})


# In a build


def root_ir(project, level="stablehlo"):
    return project.ttchop("ir", "full_model", "--level", level).out


def test_the_ops_need_no_import_and_become_custom_calls(project):
    project.write("model.py", calling(*CALLS))
    project.build("model.py", code=0, flags=COMPILE)
    assert "@tt.update_cache(%" in root_ir(project) and 'head_dim_v = "32"' in root_ir(project)


def test_a_weights_dtype_reaches_the_compiler_and_is_no_op(project):
    project.write("model.py", NARROW)
    project.build("model.py", code=0, flags=COMPILE)
    assert "weight_dtype_override" not in root_ir(project)
    assert "bfp_bf4" in root_ir(project, "ttnn") and "bfp_bf8" in root_ir(project, "ttnn")


@pytest.mark.full
def test_a_loader_gets_its_rewrite_and_our_lines_are_accounted_for(project):
    project.write("loader.py", SLIDING_LOADER)
    project.build("loader.py", "--dir", "out", code=0, flags=COMPILE)
    untested = {(one["torch_op"], one["source"].split(":")[0]) for one in project.analysis("out")["untested"]}
    assert ("aten::any", "ttchop/own_tt_torch/worker/transformers_overrides.py") in untested


@pytest.mark.full
@pytest.mark.parametrize(("phase", "tokens"), [("prefill", 128), ("decode", 1)])
def test_a_mixture_of_experts_compiles(project, phase, tokens):
    project.write("mixture/config.json", json.dumps(MIXTURE))
    project.build("mixture", "--no-weights", "--phase", phase, code=0, flags=COMPILE)
    assert f"tensor<4x{tokens}x64xbf16>" in root_ir(project)  # each expert's projection of every token


def test_a_value_that_follows_from_an_op_is_no_verdict(project):
    forward = "x: x if torch.ops.tt.fill_cache(x, x).sum().item() else -x"
    project.write("model.py", module(forward, inputs="torch.ones(1, 1, 32, 32)"))
    assert "follows from torch.ops.tt.fill_cache" in project.ttchop("build", "model.py", *COMPILE, code=3).err


def test_a_left_out_op_that_only_the_trace_calls_is_no_verdict(project):
    project.write("model.py", module("x: torch.ops.tt.sampling(x) if x.is_xla else x"))
    assert "torch.ops.tt.sampling is not in" in project.ttchop("build", "model.py", *COMPILE, code=3).err


# As Tenstorrent's does, it chooses a device and enters a mode when it is imported.
INSTALLED = """
import torch, torch_xla.runtime

@torch.library.custom_op("tt::update_cache", mutates_args=())
def update_cache(cache: torch.Tensor, token: torch.Tensor, place: torch.Tensor) -> torch.Tensor:
    return cache.cummax(-1).values

update_cache.register_fake(lambda cache, token, place: torch.empty_like(cache))
torch.overrides.BaseTorchFunctionMode().__enter__()
torch_xla.runtime.set_device_type("TT")
"""


@pytest.mark.full
def test_an_installed_tt_torch_is_used_and_noticed(project):
    site = install(project, unrelated="")
    project.write("model.py", calling("update_cache"))
    project.build("model.py", code=0, flags=COMPILE)
    assert work(project.build("model.py", code=0, flags=COMPILE)) == (False, 0, 0)
    project.write(f"{site}/tt_torch.py", INSTALLED)
    assert failures(project.build("model.py", flags=COMPILE)) == [("unsupported", "full_model")]


@pytest.mark.full
def test_linked_layers_keep_their_ops_and_dtypes(project):
    project.write("model.py", STACK)
    assert project.build("model.py", "--recheck", code=0, flags=COMPILE)["work"]["calls_linked"] == 4
