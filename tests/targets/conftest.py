import contextlib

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
def store(tmp_path):
    with Store(tmp_path / "store") as opened:
        yield opened


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """It has no card until one is added."""
    made = FakeMachine(tmp_path / "machine")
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
