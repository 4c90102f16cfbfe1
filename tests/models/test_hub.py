"""Models from `hf:`: folders that are made here from configs, a stand-in for the hub, and the hub itself."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.engine.project import module, work
from tests.models.results import FLAGS, root_inputs
from tests.models.tt_models import MIXTURE
from ttchop.cli.build import plan_build
from ttchop.cli.flags import quick_flags
from ttchop.engine.results.repro_command import command_for
from ttchop.errors import InputError

SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
TEXT = SMALL | {"vocab_size": 64, "max_position_embeddings": 16}
STACKS = {f"{stack}_{name}": 1 for stack in ("encoder", "decoder") for name in ("layers", "attention_heads")}
CONFIGS = {
    "bert": TEXT | {"model_type": "bert", "architectures": ["BertForMaskedLM"]},
    "llama": TEXT | {"model_type": "llama", "architectures": ["LlamaForCausalLM"]},
    "t5": {"model_type": "t5", "d_model": 32, "num_layers": 1, "num_heads": 1, "vocab_size": 64},
    "vit": SMALL | {"model_type": "vit", "image_size": 32},
    "clip": {"model_type": "clip", "text_config": TEXT, "vision_config": SMALL | {"image_size": 32}},
    "wav2vec2": SMALL | {"model_type": "wav2vec2"},
    "whisper": STACKS | {"model_type": "whisper", "d_model": 32, "max_source_positions": 8},
    "kernel": TEXT | {"model_type": "llama", "attn_implementation": "org/kernel"},
    "mixture": MIXTURE,
    "gateless": {"model_type": "nemotron_h", "layers_block_type": ["moe"]},
    "awq": TEXT | {"model_type": "llama", "quantization_config": {"quant_method": "awq"}},
    "swin": {"model_type": "swin"},
    "series": {"model_type": "patchtst"},
    "unknown": {"model_type": "no_such_type"},
    "custom": {
        "model_type": "custom_net",
        "architectures": ["Net"],
        "auto_map": {"AutoConfig": "code.Config", "AutoModel": "code.Net"},
        "vocab_size": 64,
    },
}
CUSTOM_CODE = """
import pathlib, torch, transformers

pathlib.Path({mark!r}).touch()

class Config(transformers.PretrainedConfig):
    model_type = "custom_net"

class Net(transformers.PreTrainedModel):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        self.table = torch.nn.Embedding(config.vocab_size, 32)

    def forward(self, input_ids):
        return {sign}self.table(input_ids)
"""


def save_bert(folder, seed=0, **changes):
    import torch
    import transformers

    torch.manual_seed(seed)
    config = transformers.BertConfig(**TEXT | changes)
    transformers.BertModel(config, add_pooling_layer=False).save_pretrained(folder)


# Names


@pytest.fixture
def spec_of(project, monkeypatch):
    monkeypatch.chdir(project.path)
    monkeypatch.setenv("USE_HUB_KERNELS", "NO")  # a load sets it, and later tests must not inherit that
    for name, config in CONFIGS.items():
        project.write(f"{name}/config.json", json.dumps(config))
    return lambda *words: plan_build(quick_flags(list(words)))[0].specs[0]


@pytest.mark.parametrize("word", ["bert", "./bert", "bert/", "hf:bert", "hf:./bert"])
def test_a_folder_is_one_model_however_it_is_written(project, spec_of, word):
    spec = spec_of(word)
    assert (spec.subject, spec.folder) == (f"hf:{project.path}/bert", f"{project.path}/bert")
    assert command_for(spec) == ("ttchop", "build", "hf:.")


def test_a_name_in_the_config_wins_over_a_folder(project, spec_of):
    project.write("ttchop.toml", '[models.bert]\nmodel = "hf:org/name"\n[models.b]\nmodel = "vit"')
    assert (spec_of("bert").model, spec_of("b").model) == ("hf:org/name", f"hf:{project.path}/vit")


def test_the_command_of_a_model_from_the_hub_works_in_any_folder(project, spec_of):
    words = ("hf:org/name", "--arg", "seq=8", "--phase", "decode", "--no-weights", "--depends")
    spec = spec_of(*words, "bert")
    assert command_for(spec)[2:] == (*words, f"{project.path}/bert")
    assert spec.subject == "hf:org/name::decode"


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["hf:"], "names no model"),
        (["hf:a/b/c"], "names no model"),
        (["hf:a b"], "names no model"),
        (["hf:./absent"], "absent/config.json"),
        (["./"], "holds no config.json"),
        (["hf:a/b", "--ir", "."], "a model or --ir, not both"),
        (["--ir", ".", "--no-weights"], "--no-weights needs a PyTorch model"),
    ],
)
def test_a_bad_name_is_refused_before_anything_starts(project, words, said):
    assert said in project.ttchop("build", *words, code=2).err


# Inputs


def load(spec):
    from ttchop.frontends.worker.load.choice import load_named

    return load_named(spec)[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "class_name", "shapes"),
    [
        ("bert", "BertForMaskedLM", {"input_ids": (1, 16), "attention_mask": (1, 16)}),
        ("bert --arg architecture=AutoModel", "BertModel", {"input_ids": (1, 16), "attention_mask": (1, 16)}),
        (
            "llama --phase prefill --arg seq=4",
            "LlamaForCausalLM",
            {"input_ids": (1, 4), "attention_mask": (1, 4)},
        ),
        (
            "t5 --arg batch=2",
            "T5Model",
            dict.fromkeys(["input_ids", "attention_mask", "decoder_input_ids"], (2, 128)),
        ),
        ("vit", "ViTModel", {"pixel_values": (1, 3, 32, 32)}),
        (
            "clip",
            "CLIPModel",
            {"input_ids": (1, 16), "attention_mask": (1, 16), "pixel_values": (1, 3, 32, 32)},
        ),
        ("wav2vec2 --arg samples=800", "Wav2Vec2Model", {"input_values": (1, 800)}),
        ("whisper --arg seq=2", "WhisperModel", {"input_features": (1, 80, 16), "decoder_input_ids": (1, 2)}),
    ],
)
def test_each_kind_of_model_gets_inputs_that_it_runs_on(spec_of, words, class_name, shapes):
    from ttchop.frontends.worker.load.no_weights import MixedDevices

    loaded = load(spec_of(*words.split(), "--no-weights"))
    assert type(loaded.model).__name__ == class_name
    assert {(str(one.dtype), one.is_meta) for one in loaded.model.parameters()} == {("torch.bfloat16", True)}
    assert {name: tuple(value.shape) for name, value in loaded.kwargs.items()} == shapes
    mode = MixedDevices()
    forward_pass = loaded.forward_pass(mode.copies)
    with mode:
        assert forward_pass()[0].is_meta


@pytest.mark.slow
def test_a_decode_step_gives_the_last_logits_of_the_whole_sequence(spec_of):
    import torch
    import transformers

    transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT)).save_pretrained("llama")
    whole, step = (
        load(spec_of("llama", "--dtype=float32", f"--phase={one}")) for one in ("prefill", "decode")
    )
    assert step.kwargs["input_ids"].shape == (1, 1)
    torch.testing.assert_close(step.model(**step.kwargs).logits, whole.model(**whole.kwargs).logits[:, -1:])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("bert --phase decode", "--phase is for a causal language model"),
        ("bert --variant Base", "--variant is for a tt-forge-models loader"),
        ("bert --arg seq=17", "more than the 16 positions"),
        ("bert --arg batch=0", "--arg batch must be 1 or more"),
        ("bert --arg architecture=pipeline", "has no pipeline for the model type bert"),
        ("vit --arg seq=8", "These are: architecture, layers, experts, batch, size."),
        ("mixture --arg layers=0", "from 1 to the 4 of this model, not 0"),
        ("mixture --arg layers=5", "from 1 to the 4 of this model, not 5"),
        ("mixture --arg layers=1.5", "--arg layers must be of the type int"),
        ("swin --arg layers=1", "a swin config names none"),
        ("mixture --arg experts=tt_moe", "over several chips"),
        ("mixture --arg experts=dense", "must be one of tt_dense, tt_moe, batched_mm"),
        ("llama --arg experts=tt_dense", "LlamaForCausalLM has no experts"),
        ("gateless --arg experts=tt_dense", "Use --arg experts=batched_mm"),
        ("awq", "quantized with awq"),
        ("llama --phase decode --arg seq=1", "seq=2 or more"),
        ("series", "cannot make the past_values .* --inputs-path"),
        ("unknown", "transformers cannot read the config.json"),
    ],
)
def test_what_a_model_cannot_do_is_refused(spec_of, words, said):
    with pytest.raises(InputError, match=said):
        load(spec_of(*words.split(), "--no-weights"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "backend"),
    [("mixture", "tt_dense"), ("mixture --arg experts=eager", "eager"), ("gateless", "batched_mm")],
)
def test_experts_are_dense_where_they_can_be(tt_helpers, spec_of, words, backend):
    assert load(spec_of(*words.split(), "--no-weights")).model.config._experts_implementation == backend


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "stacks"),
    [
        ("gpt2", ["h"]),
        ("t5", ["encoder.block", "decoder.block"]),
        ("bart", ["encoder.layers", "decoder.layers"]),
        ("clip", ["text_model.encoder.layers", "vision_model.encoder.layers"]),
        ("gemma3n_text", ["layers"]),
    ],
)
def test_layers_cuts_every_stack(project, spec_of, kind, stacks):
    project.write("deep/config.json", json.dumps({"model_type": kind}))
    model = load(spec_of("deep", "--arg", "layers=2", "--no-weights")).model
    assert [len(model.get_submodule(path)) for path in stacks] == [2] * len(stacks)
    assert len(getattr(model.config, "layer_types", "ab")) == 2


@pytest.mark.slow
def test_fewer_layers_have_the_checkpoints_weights_or_are_refused(project, spec_of):
    import torch
    import transformers

    saved = transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT | {"num_hidden_layers": 3}))
    saved.save_pretrained("llama")
    cut = load(spec_of("llama", "--arg", "layers=2", "--dtype=float32")).model
    assert len(cut.model.layers) == 2
    assert all(torch.equal(weight, saved.state_dict()[name]) for name, weight in cut.state_dict().items())
    project.write("deep/config.json", '{"model_type": "gemma3n_text"}')  # an embedding has a part for each
    with pytest.raises(InputError, match=r"embed_tokens_per_layer\.weight that its checkpoint lacks"):
        load(spec_of("deep", "--arg", "layers=2"))


@pytest.mark.slow
def test_mxfp4_is_unpacked(tt_helpers, project, spec_of):
    import torch
    import transformers
    from safetensors.torch import save_file

    weights = transformers.GptOssForCausalLM(transformers.AutoConfig.from_pretrained("mixture")).state_dict()
    for name in [name for name in weights if name.endswith("_proj")]:
        experts, _, outputs = weights.pop(name).shape
        # A byte holds two numbers, and 2 is the code of 1.0. A scale is an exponent, with a bias of 127.
        weights[f"{name}_blocks"] = torch.full((experts, outputs, 1, 16), 0x22, dtype=torch.uint8)
        weights[f"{name}_scales"] = torch.full((experts, outputs, 1), 128, dtype=torch.uint8)
    save_file(weights, "mixture/model.safetensors")
    project.write(
        "mixture/config.json", json.dumps(MIXTURE | {"quantization_config": {"quant_method": "mxfp4"}})
    )
    real, outline = (
        load(spec_of("mixture", "--arg", "layers=1", *more)).model for more in ([], ["--no-weights"])
    )
    assert real.model.layers[0].mlp.experts.gate_up_proj.unique().tolist() == [2.0]
    types = [
        {name: (one.shape, one.dtype) for name, one in each.named_parameters()} for each in (real, outline)
    ]
    assert types[0] == types[1]


@pytest.mark.slow
def test_your_own_file_cannot_pass_a_quantized_model_off_as_plain(project, spec_of):
    loading = "import transformers\nreturn transformers.AutoModel.from_pretrained('awq')"
    project.write("quantized.py", module("x: x", load=loading))
    with pytest.raises(InputError, match="quantized with awq"):
        load(spec_of("quantized.py", "--no-weights"))


@pytest.mark.slow
def test_a_config_cannot_have_a_kernel_fetched(spec_of):
    assert load(spec_of("kernel", "--no-weights")).model.config._attn_implementation == "sdpa"


@pytest.mark.slow
def test_a_missing_package_is_named(spec_of, monkeypatch):
    import transformers

    def needs_a_package(*_):
        import not_installed_anywhere  # noqa: F401

    monkeypatch.setattr(transformers.ViTModel, "__init__", needs_a_package)
    with pytest.raises(
        InputError, match=r"missing: No module named 'not_installed_anywhere'\n.*\n.*ttchop\[hf\]"
    ):
        load(spec_of("vit", "--no-weights"))


@pytest.mark.slow
def test_a_folder_without_weights_points_to_the_flag(spec_of):
    with pytest.raises(InputError, match="--no-weights"):
        load(spec_of("bert"))


# Whole builds


@pytest.mark.slow
def test_a_folder_is_built_once_and_again_when_it_changes(project):
    def build():
        return project.build("tiny", "--dir", "out", code=0, flags=FLAGS)

    save_bert(project.path / "tiny")
    build()
    assert root_inputs(project.analysis("out")) == ["1x16 int64", "1x16 int64"]
    assert work(build()) == (False, 0, 0)
    save_bert(project.path / "tiny", seed=1)
    assert "file model.safetensors changed" in build()["explain"]
    config = project.path / "tiny/config.json"
    config.write_text(config.read_text().replace('"gelu"', '"relu"'))
    assert work(build())[:2] == (True, 1)
    assert "config.json" in project.ttchop("diff", "--model", "hf:./tiny").out


class Hub(BaseHTTPRequestHandler):
    """Serves the folder `server.commit` under `server.root` as the model org/tiny."""

    def do_HEAD(self):
        name, _, rest = self.path.partition("/resolve/")
        file = self.server.root / self.server.commit / rest.partition("/")[2]
        found = name == "/org/tiny" and file.is_file()
        self.body = file.read_bytes() if found else b""
        self.send_response(200 if found else 404)
        if not found:
            self.send_header("X-Error-Code", "EntryNotFound" if name == "/org/tiny" else "RepoNotFound")
        self.send_header("X-Repo-Commit", self.server.commit)
        self.send_header("ETag", hashlib.sha256(self.body).hexdigest())
        self.send_header("Content-Length", str(len(self.body)))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.body)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def hub(shared):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.commit = shared.path.parent / "served", "a" * 40
        shared.env = {name: value for name, value in shared.env.items() if not name.startswith("HF_")}
        shared.env |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "no_proxy": "127.0.0.1"}
        shared.env["HF_HOME"] = str(shared.path.parent / "hf")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.slow
def test_a_download_shows_and_a_new_snapshot_is_built(shared, hub):
    def build():
        return shared.ttchop("build", "hf:org/tiny", *FLAGS, "--json")

    save_bert(hub.root / hub.commit)
    assert "loading the model: downloading model.safetensors, 0 B of " in build().err
    assert work(build().json()) == (False, 0, 0)

    hub.commit = "b" * 40
    save_bert(hub.root / hub.commit, hidden_act="relu")
    shared.run("hf", "download", "org/tiny", "config.json")
    assert work(build().json())[:2] == (True, 1)
    causes = shared.ttchop("diff", "--model", "hf:org/tiny", "--json").json()["cause_details"]
    assert [(one["old"], one["new"]) for one in causes if one["name"] == "hf:org/tiny"] == [
        ("a" * 8, "b" * 8)
    ]
    assert (
        "the hub has no config.json of org/other"
        in shared.ttchop("build", "hf:org/other", *FLAGS, code=2).err
    )


@pytest.mark.slow
def test_a_models_own_code_runs_only_when_asked_for(shared, hub):
    def build(*more, code=0):
        return shared.ttchop("build", "custom", "--no-weights", "--json", *FLAGS, *more, code=code)

    mark = shared.path / "it ran"
    shared.write("custom/config.json", json.dumps(CONFIGS["custom"]))
    shared.write("custom/code.py", CUSTOM_CODE.format(mark=str(mark), sign=""))
    assert "give --trust-remote-code" in build(code=2).err and not mark.exists()
    assert build("--trust-remote-code").json()["passed"] and mark.exists()
    shared.write("custom/code.py", CUSTOM_CODE.format(mark=str(mark), sign="-"))
    assert work(build("--trust-remote-code").json())[:2] == (True, 1)


SLOW_DOWNLOAD = """
import time, tqdm
with tqdm.tqdm(unit="B", desc="weights.bin", total=12, disable=True) as bar:
    for _ in range(12):
        time.sleep(0.5)
        bar.update(1)
"""


@pytest.mark.slow
def test_a_download_that_moves_is_no_hang(project):
    project.write("model.py", module("x: -x", top=SLOW_DOWNLOAD))
    done = project.ttchop("build", "model.py", "--load-timeout", "4", *FLAGS)
    assert "downloading weights.bin, 0 B of 12 B" in done.err


@pytest.mark.full
@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        "google-bert/bert-base-uncased",
        "facebook/dinov2-small",
        "facebook/wav2vec2-base-960h",
        "openai/whisper-tiny",
        "facebook/detr-resnet-50",
        "google-t5/t5-small",
        "HuggingFaceTB/SmolLM2-135M-Instruct --phase prefill",
        "HuggingFaceTB/SmolLM2-135M-Instruct --phase decode",
    ],
)
def test_a_pretrained_model_builds(project, words):
    given = (*f"hf:{words}".split(), "--root-only")
    assert project.build(*given, code=0)["passed"]
    assert work(project.build(*given, code=0)) == (False, 0, 0)
