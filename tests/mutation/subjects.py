"""The real models that are mutated, each as a file of the user's with a config beside it.

A library's classes are read from the installed package, so that they become code of the user's.
"""

import ast
import importlib
import json
from pathlib import Path
from typing import NamedTuple

_BENCHMARKS = Path(__file__).parents[2] / "benchmarks/models"
_TOP = """\
import functools, json, pathlib
import torch
from torch import nn
"""
_CONFIG = 'CONFIG = json.loads(pathlib.Path(__file__).with_name("config.json").read_text())'
_IMAGE = "torch.randn(1, 3, 16, 16)"


class Version(NamedTuple):
    """What a model's two files hold."""

    source: str
    config: dict

    def lines(self):
        return [*self.source.splitlines(), *(f"{key}: {value}" for key, value in self.config.items())]

    def write(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in (("model.py", self.source), ("config.json", json.dumps(self.config))):
            (folder / name).write_text(text)


def _version(code, model, inputs, **config):
    source = f"{_TOP}{code}\ndef load_model():\n    return {model}\ndef get_inputs():\n    return {inputs}"
    tree = ast.parse(source)
    # A resident makes only the imports that come first.
    at = next(n for n, one in enumerate(tree.body) if not isinstance(one, ast.Import | ast.ImportFrom))
    tree.body[at:at] = ast.parse(_CONFIG).body
    return Version(ast.unparse(tree), config)


def _taken(module, names):
    """Returns the source of some of a module's definitions, after an import of all else that they name."""
    loaded = importlib.import_module(module)
    tree = ast.parse(Path(loaded.__file__).read_text())
    taken = [node for node in tree.body if getattr(node, "name", "") in names.split()]
    used = {node.id for one in taken for node in ast.walk(one) if isinstance(node, ast.Name)}
    others = sorted(used & vars(loaded).keys() - {*names.split(), "torch", "nn"})
    return "\n".join([f"from {module} import {', '.join(others)}", *map(ast.unparse, taken)])


def conformer():
    tree = ast.parse((_BENCHMARKS / "conformer.py").read_text())
    kept = [one for one in tree.body if isinstance(one, ast.ClassDef | ast.FunctionDef)][:-2]  # no loaders
    sizes = "WIDTH, HEADS, KERNEL, FEATURES, TOKENS = CONFIG['width'], CONFIG['heads'], 3, 2, 8"
    code = "\n".join([sizes, *map(ast.unparse, kept)])
    return _version(code, "Model(CONFIG['layers'])", "torch.randn(1, 16, 2)", width=8, heads=2, layers=2)


def resnet():
    code = _taken("torchvision.models.resnet", "conv3x3 conv1x1 BasicBlock")
    first = "BasicBlock(3, CONFIG['width'], downsample=conv1x1(3, CONFIG['width']))"
    rest = "*[BasicBlock(CONFIG['width'], CONFIG['width']) for _ in range(CONFIG['layers'])]"
    return _version(code, f"nn.Sequential({first}, {rest})", _IMAGE, width=4, layers=2)


def vit():
    code = _taken("torchvision.models.vision_transformer", "EncoderBlock Encoder")
    config = {"num_layers": 3, "num_heads": 2, "mlp_dim": 16, "dropout": 0.0, "attention_dropout": 0.0}
    return _version(code, "Encoder(4, hidden_dim=8, **CONFIG)", "torch.randn(1, 4, 8)", **config)


def swin():
    names = "_get_relative_position_bias shifted_window_attention ShiftedWindowAttention SwinTransformerBlock"
    block = "SwinTransformerBlock(8, window_size=[2, 2], shift_size=[0, 0], **CONFIG)"
    return _version(
        _taken("torchvision.models.swin_transformer", names),
        f"nn.Sequential(*[{block} for _ in range(2)])",
        "torch.randn(1, 4, 4, 8)",
        num_heads=2,
        mlp_ratio=2.0,
    )


def _llama(code):
    return _version(
        code,
        "LlamaModel(LlamaConfig(vocab_size=32, hidden_size=16, **CONFIG))",
        "torch.randint(0, 32, (1, 4))",
        intermediate_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        hidden_act="silu",
        rms_norm_eps=1e-5,
        attention_bias=False,
        use_cache=True,
        output_hidden_states=False,
    )


def llama():
    names = "LlamaRMSNorm rotate_half apply_rotary_pos_emb LlamaMLP LlamaAttention LlamaDecoderLayer"
    return _llama(
        _taken("transformers.models.llama.modeling_llama", f"{names} LlamaPreTrainedModel LlamaModel")
    )


def installed_llama():
    """The library's own classes, of which only the config can change."""
    return _llama("from transformers import LlamaConfig, LlamaModel")


# With each model, two of its modules that begin alike. The second's export, which may be the first's or a
# stored one, is compared too.
SUBJECTS = {
    "conformer": (conformer, ("layers.0.attention", "layers.1.attention")),
    "resnet": (resnet, ("1", "2")),
    "vit": (vit, ("layers.encoder_layer_0.mlp", "layers.encoder_layer_1.mlp")),
    "swin": (swin, ("0.attn", "1.attn")),
    "llama": (llama, ("layers.0.mlp", "layers.1.mlp")),
    "installed_llama": (installed_llama, ("layers.0.mlp", "layers.1.mlp")),
}
