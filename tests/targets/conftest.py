import contextlib
import shutil

import pytest

from tests.targets.machine import FakeMachine
from ttchop.config.residents import chosen_residence
from ttchop.pools.pool import open_pool
from ttchop.records.options import Options
from ttchop.records.targets import Machine
from ttchop.targets import cards
from ttchop.targets.resolve import resolve
from ttchop_cache import Store


@pytest.fixture
def store(tmp_path, tmp_path_factory):
    """It is empty. The path of the kernels is in a resident's name, so all tests have the same."""
    with Store(tmp_path / "store", kernel_dir=tmp_path_factory.getbasetemp() / "kernels") as opened:
        yield opened


@pytest.fixture
def machine(tmp_path_factory, monkeypatch):
    """It has no card until one is added. Each test's is new but at one path, so that they share residents."""
    root = tmp_path_factory.getbasetemp() / "fake-machine"
    shutil.rmtree(root, ignore_errors=True)
    made = FakeMachine(root)
    monkeypatch.setattr(cards, "ROOT", made.root)
    monkeypatch.delenv("TT_VISIBLE_DEVICES", raising=False)
    for name, value in made.environ().items():
        monkeypatch.setenv(name, value)
    return made


@pytest.fixture
def pool_of(store):
    """Opens a pool from the fields of Options and Machine."""
    with contextlib.ExitStack() as stack:

        def opened(**fields):
            spread = Machine(
                residence=chosen_residence(),
                **{name: fields.pop(name) for name in Machine.__struct_fields__ if name in fields},
            )
            pool = open_pool(resolve(Options(**fields), store), spread, store, runs=True)
            return stack.enter_context(contextlib.closing(pool))

        yield opened
