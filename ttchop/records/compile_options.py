"""The names of the plugin's compile options. Tenstorrent's ignores any other name, and says nothing."""

from collections.abc import Iterator, Mapping

from ttchop.text import nearest

# Those of tt-xla 95c1c1ce, each with its name in tt-mlir's pipeline if it has one there.
PIPELINE_NAMES = {
    "optimization_level": "optimization-level",
    "math_fidelity": "compute-cfg-math-fidelity",
    "fp32_dest_acc_en": "compute-cfg-fp32-dest-acc-en",
    "experimental_weight_dtype": "experimental-weight-dtype",
    "experimental-kv-cache-dtype": "experimental-kv-cache-dtype",
    "enable_activation_dtype_lowering": "enable-activation-dtype-lowering",
    "enable_trace": "enable-trace",
    "enable_create_d2m_subgraphs": "enable-create-d2m-subgraphs",
    "enable_const_eval": "enable-const-eval",
    "enable_const_eval_on_cpu": "enable-cpu-hoisted-const-eval",
    "enable_const_eval_inputs_to_system_memory": "enable-const-eval-inputs-to-system-memory",
    "experimental_enable_permute_matmul_fusion": "enable-permute-matmul-fusion",
    "experimental_enable_fusing_conv2d_with_multiply_pattern": "enable-fusing-conv2d-with-multiply-pattern",
    "experimental-enable-dram-space-saving-optimization": "enable-dram-space-saving-optimization-pass",
}
_OF_OUTPUT = (
    "export_tensors",
    "target_module",
    "codegen_split_files",
    "codegen_try_recover_structure",
    "ttnn_perf_metrics_enabled",
    "ttnn_perf_metrics_output_file",
)
# With these the plugin would skip the run and call it a success, or write its IR elsewhere.
RESERVED = ("backend", "dry_run", "export_path", "export_model_name")
_KNOWN = (*PIPELINE_NAMES, *_OF_OUTPUT)
_TYPO = 0.85  # a name that is less like a known one may be an option of a later plugin


def meant_by(name: str, likeness: float = _TYPO) -> str | None:
    """Returns the option that an unknown name is a misspelling of, if there is one."""
    if name in _KNOWN:
        return None
    known = {_plain(one): one for one in _KNOWN}
    return known.get(nearest(_plain(name), known, likeness) or "")


def usable_options(set_by_model: Mapping[str, str]) -> dict[str, str]:
    """Returns those of a model's own options that shape what is compiled, and that a plugin takes."""
    return {
        name: value
        for name, value in set_by_model.items()
        if name not in (*RESERVED, *_OF_OUTPUT) and not meant_by(name)
    }


def option_notes(given: Mapping[str, str], set_by_model: Mapping[str, str]) -> Iterator[str]:
    """Yields a note on each option that the tests were given, or that the model sets, that may do nothing."""
    for name in given:
        if name not in _KNOWN:
            near = meant_by(name, 0.6)
            yield (
                f"ttchop knows no compile option {name}, and a plugin that lacks it ignores it."
                + (f" Did you mean {near}?" if near else "")
            )
    for name in set_by_model:
        if near := meant_by(name):
            yield f"The model sets the compile option {name}, which does nothing. Did you mean {near}?"


def _plain(name: str) -> str:
    return name.lower().replace("-", "_").strip("_ ")
