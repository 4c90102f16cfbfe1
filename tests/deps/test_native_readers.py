"""The readers that models use. One process runs them all, each on a file of its own."""

import pytest

pytestmark = pytest.mark.slow

IMPORTS = """
import h5py, mmap, numpy as np, safetensors, safetensors.flax, safetensors.numpy, safetensors.torch
import sentencepiece, tokenizers, torch
from safetensors.torch import load_file
"""
SAFETENSORS = "safetensors.torch.save_model(torch.nn.Linear(2, 2), {})"
RAW = "np.zeros(4, 'f4').tofile({})"
READERS = {
    "safe_open": (SAFETENSORS, "safetensors.safe_open({}, 'np').get_tensor('bias')"),
    "load_file": (SAFETENSORS, "load_file({})"),
    "numpy_load_file": (SAFETENSORS, "safetensors.numpy.load_file({})"),
    "flax_load_file": (SAFETENSORS, "safetensors.flax.load_file({})"),
    "load_model": (SAFETENSORS, "safetensors.torch.load_model(torch.nn.Linear(2, 2), {})"),
    "tokenizers": (
        "tokenizers.Tokenizer(tokenizers.models.BPE()).save({})",
        "tokenizers.Tokenizer.from_file({})",
    ),
    "sentencepiece": (
        "sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(['a b']), model_type='char',"
        " model_writer=open({}, 'wb', buffering=0), minloglevel=2)",
        "sentencepiece.SentencePieceProcessor(model_file={})",
    ),
    "h5py": ("h5py.File({}, 'w').close()", "h5py.File({}).close()"),
    "h5py_to_update": ("h5py.File({}, 'w').close()", "h5py.File({}, 'r+').close()"),
    "from_file": (RAW, "torch.from_file({}, size=4)"),
    "shared_from_file": (RAW, "torch.from_file({}, shared=True, size=4)"),
    "storage": (RAW, "torch.UntypedStorage.from_file({}, False, 16)"),
    "memmap": (RAW, "np.memmap({})"),
    "fromfile": (RAW, "np.fromfile({})"),
    "mapped_load": ("torch.save(torch.ones(2), {})", "torch.load({}, mmap=True)"),
    "jit": ("torch.jit.script(torch.nn.ReLU()).save({})", "torch.jit.load({})"),
}


@pytest.fixture(scope="module")
def noticed(shared_folder, tmp_path_factory):
    folder = shared_folder
    writes, reads = ([lines[which].format(repr(name)) for name, lines in READERS.items()] for which in (0, 1))
    (folder.home / "write.py").write_text(IMPORTS + "\n".join(writes))
    folder.shell("$PY ../write.py")
    # The reader for flax has jax load the plugin, which unpacks its runtime over any earlier copy.
    variables = {"JAX_PLATFORMS": "cpu", "TMPDIR": str(tmp_path_factory.mktemp("unpacked"))}
    folder.record(f"os.environ.update({variables})" + IMPORTS + "\n".join(reads))
    assert folder.edited_meanwhile() == []
    folder.shell("for name in *; do echo >> $name; done")
    return folder.changes()


@pytest.mark.parametrize("name", READERS)
def test_the_readers_file_is_a_dependency(noticed, name):
    assert f"file {name} changed" in noticed
