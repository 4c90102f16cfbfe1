"""Builds the tt-mlir commands that take a program through the stage at which it failed."""

import re

from ttchop.records.compile_options import PIPELINE_NAMES
from ttchop.records.machines import ONE_CHIP
from ttchop.records.run import Analysis
from ttchop.records.verdict import Test

OPT_INPUT = "stablehlo_unmarked.mlir"

_ARCHES = {"blackhole": "blackhole", "wormhole": "wormhole_b0"}
# The plugin's defaults, where they differ from those of the pipeline.
_DEFAULTS = {"experimental_enable_permute_matmul_fusion": "true"}
# The plugin's values that the pipeline spells otherwise.
_VALUES = {"yes": "true", "on": "true", "no": "false", "off": "false", "ttnn_default": "undefined"}


def commands(analysis: Analysis, test: Test, files: set[str]) -> list[str]:
    """Returns the shell lines to run in a reproducer's folder, which holds the files named in `files`."""
    sharded = test.program.mesh != ONE_CHIP
    if "ttir.mlir" in files:
        lines, ttir = [], "ttir.mlir"
    else:
        source = OPT_INPUT if OPT_INPUT in files else "stablehlo.mlir"
        roles = ",".join(tensor.role for tensor in test.program.inputs)
        given = [f"argument-types=main={roles}"] if OPT_INPUT in files and roles else []
        # The program names its mesh. As with the plugin, its results stay on the chips that have them.
        given += [f"result-presharded={','.join('1' * len(test.program.outputs))}"] if sharded else []
        types = f'="{" ".join(given)}"' if given else ""
        ttir = "out_ttir.mlir"
        lines = [f"ttmlir-opt --stablehlo-pipeline{types} --stablehlo-to-ttir-pipeline {source} -o {ttir}"]
    stage = test.verdict.stage
    if stage == "stablehlo":
        return lines
    on_card = stage in ("compiled", "ran")
    if on_card:
        lines.append("ttrt query --save-artifacts")
        options = ["system-desc-path=ttrt-artifacts/system_desc.ttsys"]
    else:
        arch = _ARCHES.get(analysis.toolchain.arch)
        options = [f"mock-system-desc-arch={arch}"] if arch else []
    options += ["mesh-shape={},{}".format(*test.program.mesh)] if sharded else []
    for name, value in (_DEFAULTS | analysis.options.compile_options).items():
        if name in PIPELINE_NAMES and re.fullmatch(r"\w+", value, re.ASCII):
            options.append(f"{PIPELINE_NAMES[name]}={_VALUES.get(value.lower(), value.lower())}")
    lines.append(f'ttmlir-opt --ttir-to-ttnn-runtime-pipeline="{" ".join(options)}" {ttir} -o out_ttnn.mlir')
    if stage != "ttir":
        lines.append("ttmlir-translate --ttnn-to-flatbuffer out_ttnn.mlir -o out.ttnn")
    return [*lines, "ttrt run out.ttnn"] if on_card else lines
