"""A suite of twelve different small models, built one by one and two at a time."""

import shutil
from collections import defaultdict
from pathlib import Path

from benchmarks.subject import TTCHOP, timed, with_residents
from benchmarks.table import Samples

# Each model's layers, and the shape of its input.
_MODELS = {
    "mlp": ("nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)", (8, 64)),
    "gelu_mlp": ("nn.Linear(96, 192), nn.GELU(), nn.Linear(192, 96), nn.LayerNorm(96)", (4, 96)),
    "conv": ("nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)", (1, 3, 32, 32)),
    "depthwise": ("nn.Conv2d(32, 32, 3, groups=32), nn.SiLU(), nn.Conv2d(32, 64, 1)", (1, 32, 16, 16)),
    "conv1d": ("nn.Conv1d(8, 32, 5), nn.Tanh(), nn.Conv1d(32, 8, 3)", (2, 8, 64)),
    "encoder": ("nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)", (1, 32, 64)),
    "wide_encoder": ("nn.TransformerEncoderLayer(128, 2, 256, activation='gelu')", (16, 2, 128)),
    "group_norm": ("nn.GroupNorm(4, 32), nn.Mish(), nn.Conv2d(32, 32, 1)", (1, 32, 8, 8)),
    "classifier": ("nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(48, 20), nn.Softmax(1)", (2, 48, 7, 7)),
    "gated": ("nn.Linear(40, 160), nn.GLU(), nn.RMSNorm(80)", (6, 40)),
    "upsample": ("nn.ConvTranspose2d(16, 8, 2, 2), nn.LeakyReLU(), nn.AvgPool2d(2)", (1, 16, 12, 12)),
    "autoencoder": ("nn.Linear(256, 32), nn.ELU(), nn.Linear(32, 256), nn.Sigmoid()", (16, 256)),
}
_FILE = """import torch
from torch import nn

load_model, get_inputs = lambda: nn.Sequential({}), lambda: torch.randn{}
"""


def measure_suite(folder: Path, rounds: int) -> Samples:
    """Returns the samples of each row. Each build has an empty store."""
    for name, (layers, shape) in _MODELS.items():
        (folder / f"{name}.py").write_text(_FILE.format(layers, shape))
    (folder / "ttchop.toml").write_text(
        "".join(f'[models.{name}]\nmodel = "{name}.py"\n' for name in _MODELS)
    )

    def seconds(jobs: int, environ: dict[str, str] | None) -> float:
        for name in ("store", "ttchop-out"):
            shutil.rmtree(folder / name, ignore_errors=True)
        flags = ["--target=mock", "--front-end=torch-xla", "--depth=compile", "--cache-dir=store"]
        return timed([*TTCHOP, "build", *flags, f"--jobs={jobs}"], folder, environ).seconds

    found = defaultdict(list)
    seconds(2, with_residents())
    for _ in range(rounds):
        for remark, environ in (("", with_residents()), (", without residents", None)):
            one, two = seconds(1, environ), seconds(2, environ)
            found[f"`-j 1`{remark}, s"].append(one)
            found[f"`-j 2` ÷ `-j 1`{remark}"].append(two / one)
    return found
