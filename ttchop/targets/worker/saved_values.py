"""Reads and writes the file of inputs and expected results that goes with a program's `ttnn` script."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ttchop.ir.translate.frame import PARTS, VALUES_FILE
from ttchop.ir.worker.input_values import Array, Packed, Sample, numpy_dtype, read_sample
from ttchop.records.job import Job
from ttchop.records.machines import ONE_CHIP, Mesh, chips_in
from ttchop.records.sharding import Spec, shard_of
from ttchop.records.verdict import Program, Tensor
from ttchop.targets.worker.compare import coarsest_float, error_bound


def plain(array: Array) -> Array:
    """Returns an array in one of numpy's own types. A complex number becomes a pair, as on the chip."""
    if array.dtype.kind == "c":
        array = np.stack([array.real, array.imag], -1)
    with np.errstate(over="ignore"):
        return array if array.dtype.kind in "biu" else array.astype(np.float32)


def typed(array: Array, dtype: np.dtype[Any]) -> Array:
    """Undoes `plain`."""
    with np.errstate(all="ignore"):
        return (array[..., 0] + 1j * array[..., 1] if dtype.kind == "c" else array).astype(dtype)


def sample_of(job: Job) -> Sample | None:
    """Returns a job's own values, if it has any. Those of a reproducer have no results of PyTorch's."""
    if job.sample is None:
        return None
    if not job.sample.endswith(VALUES_FILE):
        return read_sample(job.sample)
    with np.load(job.sample) as saved:
        types = enumerate(job.program.inputs)
        arrays = [typed(saved[f"input_{number}"], numpy_dtype(one.dtype)) for number, one in types]
    packed = [Packed(one.dtype.name, one.shape, memoryview(one.tobytes())) for one in arrays]
    return Sample(packed, [None] * len(job.program.outputs))


def save(path: Path, inputs: Sequence[Array], program: Program | None = None) -> None:
    """Saves the inputs. Given a program for a mesh, the file also says which part of them each chip has."""
    np.savez(path, **_numbered("input", inputs), **(_parts_of_inputs(program) if program else {}))


def save_mismatch(
    path: Path,
    job: Job,
    inputs: Sequence[Array],
    expected: Sequence[Array],
    result_specs: Sequence[Spec] = (),
) -> None:
    """Saves the inputs with the results to expect, and the tolerance that these were held to."""
    assert job.tolerance
    bounds = [error_bound("device", one, job.tolerance, coarsest_float(job.text)) for one in expected]
    arrays = _numbered("input", inputs) | _numbered("expected", expected) | _parts_of_inputs(job.program)
    arrays |= _parts("expected", job.program.outputs, result_specs, job.program.mesh)
    partial = path.with_stem("partial")  # the worker may be ended meanwhile
    np.savez_compressed(partial, **arrays, least_pcc=job.tolerance.pcc, largest_errors=bounds)
    partial.rename(path)


def _numbered(name: str, arrays: Sequence[Array]) -> dict[str, Any]:
    return {f"{name}_{number}": plain(array) for number, array in enumerate(arrays)}


def _parts_of_inputs(program: Program) -> dict[str, Any]:
    return _parts("input", program.inputs, [tensor.spec for tensor in program.inputs], program.mesh)


def _parts(name: str, tensors: Sequence[Tensor], specs: Sequence[Spec], mesh: Mesh) -> dict[str, Any]:
    """Returns where each chip's part of each tensor starts and stops, and nothing for one chip."""
    if mesh == ONE_CHIP:
        return {}
    return {
        f"{PARTS}{name}_{number}": [
            [(cut.start, cut.stop) for cut in shard_of(tensor.shape, spec, mesh, chip)]
            for chip in range(chips_in(mesh))
        ]
        for number, (tensor, spec) in enumerate(zip(tensors, specs, strict=True))
    }
