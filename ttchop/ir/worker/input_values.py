"""Values for a program's arguments: seeded ones, or a file of the model's real ones."""

import mmap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from ttchop.records.verdict import Tensor, byte_size

Array = NDArray[Any]
_LARGE = 1024**2
_NAMES = {"i1": "bool", "bf16": "bfloat16", "complex<f32>": "complex64", "complex<f64>": "complex128"}
_FAMILIES = {"f8E": "float8_e", "f4E": "float4_e", "ui": "uint", "i": "int", "f": "float"}


class Packed(msgspec.Struct, array_like=True):
    """A tensor's values as bytes, in which form they go from torch's process to jax's."""

    dtype: str  # as numpy and torch spell it
    shape: tuple[int, ...]
    data: memoryview

    def array(self) -> Array:
        return np.frombuffer(self.data, _dtype_by_name(self.dtype)).reshape(self.shape)


class Sample(msgspec.Struct, array_like=True):
    """A graph's real inputs, and what PyTorch gave for each result, or None where that is not known."""

    inputs: list[Packed]
    expected: list[Packed | None]


def write_sample(path: Path, inputs: Sequence[Packed], expected: Sequence[Packed | None]) -> None:
    """Writes a Sample as MessagePack, one tensor at a time, so that the weights are not copied as a whole."""

    def array_of(length: int) -> bytes:
        return b"\xdd" + length.to_bytes(4)

    with path.open("wb") as file:
        file.write(array_of(2))
        for tensors in (inputs, expected):
            file.write(array_of(len(tensors)))
            file.writelines(map(msgspec.msgpack.encode, tensors))


def read_sample(path: str) -> Sample:
    """Returns a file's sample, whose values are read from the disk only as they are used."""
    with open(path, "rb") as file:  # the plugin asks for memory that it could write to
        return msgspec.msgpack.decode(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), type=Sample)


def _dtype_by_name(name: str) -> np.dtype[Any]:
    import ml_dtypes  # it takes a second to load, which an export has no need to spend

    return np.dtype(getattr(ml_dtypes, name, name))


def numpy_name(mlir: str) -> str:
    """Returns an MLIR element type's name in numpy and torch, such as float32 for f32."""
    for prefix, family in _FAMILIES.items():
        if mlir not in _NAMES and mlir.startswith(prefix):
            return family + mlir.removeprefix(prefix).lower()
    return _NAMES[mlir]


def numpy_dtype(mlir: str) -> np.dtype[Any]:
    return _dtype_by_name(numpy_name(mlir))


def zeros(tensors: Sequence[Tensor]) -> list[Array]:
    """Returns zeros, for a target that computes nothing. They take no memory until they are read."""
    return [np.zeros(tensor.shape, numpy_dtype(tensor.dtype)) for tensor in tensors]


def seeded(tensors: Sequence[Tensor], compared: bool = True) -> list[Array]:
    """Returns the same random values every time, each within the range that is valid for its argument.

    Unless the results are compared, a large tensor of floats is zeros, so that a model of any size can run.
    """
    random = np.random.default_rng(0)
    values = []
    for tensor in tensors:
        made: Any
        if not compared and tensor.dtype.startswith(("f", "bf")) and byte_size(tensor) > _LARGE:
            values += zeros([tensor])
            continue
        if tensor.low is None or tensor.high is None:
            made = random.standard_normal(tensor.shape, np.float32)
        elif tensor.dtype.startswith(("i", "ui")):
            made = random.integers(int(tensor.low), int(tensor.high), tensor.shape)
        else:
            made = random.uniform(tensor.low, tensor.high, tensor.shape)
        values.append(np.asarray(made).astype(numpy_dtype(tensor.dtype)))
    return values
