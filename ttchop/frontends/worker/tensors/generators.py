"""The global random generators of Python, torch and numpy."""

import pickle
import random

import numpy as np
import torch

from ttchop_cache import digest


def seed() -> None:
    """Seeds the generators.

    Each of the user's functions starts from the same state, so an edit to one does not change the others.
    """
    random.seed(0)
    torch.default_generator.manual_seed(0)
    np.random.seed(0)


def generator_states() -> dict[str, str]:
    """Returns a digest of each generator's state, by its library's name."""
    states = {
        "Python": random.getstate(),
        "torch": torch.get_rng_state().tolist(),
        "numpy": np.random.get_state(),
    }
    return {name: digest(pickle.dumps(state)) for name, state in states.items()}
