"""Loads the model that a spec names, by the recipe for its kind."""

import sys
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

from ttchop.frontends.worker.load.functions import functions_recipe
from ttchop.frontends.worker.load.host_room import HostRoom
from ttchop.frontends.worker.load.hub import hub_recipe, naming_packages
from ttchop.frontends.worker.load.large_tensors import sparing_memory
from ttchop.frontends.worker.load.loader import loader_recipe, naming_requirements
from ttchop.frontends.worker.load.model_and_inputs import ModelAndInputs, load_model_and_inputs
from ttchop.frontends.worker.load.no_weights import without_weights
from ttchop.frontends.worker.load.recipe import Recipe
from ttchop.frontends.worker.load.skipped_draws import SkippedDraws
from ttchop.frontends.worker.load.zoo import is_loader
from ttchop.frontends.worker.tensors.generators import seed
from ttchop.records.options import ModelSpec


def load_named(
    spec: ModelSpec, train: bool = False, skip_draws: bool = False
) -> tuple[ModelAndInputs, Recipe]:
    """Returns the model with its inputs, and its recipe.

    `train` asks for training mode. `skip_draws` lets random weights stay unfilled (see skipped_draws.py).
    """
    sys.argv = spec.files[:1] or [spec.subject]  # a file that parses its arguments must not find ours
    seed()
    room = HostRoom(spec.options)
    make_recipe = hub_recipe if spec.hub_model else loader_recipe if _is_loaders(spec) else functions_recipe
    skipped = SkippedDraws() if skip_draws and not spec.options.no_weights else None
    with skipped.watching() if skipped else nullcontext(), room.watching(), naming_what_is_missing(spec):
        if spec.options.no_weights:
            recipe = without_weights(sparing_memory(make_recipe)(spec))  # a file may build it on import
            recipe = replace(
                recipe, load=sparing_memory(recipe.load), get_inputs=sparing_memory(recipe.get_inputs)
            )
        else:
            recipe = make_recipe(spec)
        load = skipped.skipping(recipe.load) if skipped else recipe.load
        loaded = load_model_and_inputs(load, recipe.get_inputs, recipe.cast_to, train or recipe.train)
        loaded.weightless |= spec.options.no_weights  # also with no weights to drop, for its activations
        room.after_load(loaded)
    if skipped and skipped.unfilled:
        loaded.skipped = skipped
    return loaded, recipe


def naming_what_is_missing(spec: ModelSpec) -> AbstractContextManager[None]:
    """Returns a context that adds to an error of the model's code what to install."""
    if spec.hub_model:
        return naming_packages()
    return naming_requirements(spec.files[0]) if _is_loaders(spec) else nullcontext()


def _is_loaders(spec: ModelSpec) -> bool:
    return spec.model == f"{spec.files[0]}::load_model" and is_loader(spec.files[0])
