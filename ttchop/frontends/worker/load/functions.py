"""The recipe of a file with the user's own two functions."""

from ttchop.errors import InputError
from ttchop.frontends.worker.load.arguments import Arguments
from ttchop.frontends.worker.load.recipe import Recipe
from ttchop.frontends.worker.load.shard_functions import ShardFunctions
from ttchop.frontends.worker.load.user_file import import_file, load_function, name_of
from ttchop.records.options import ModelSpec, flag_of


def functions_recipe(spec: ModelSpec) -> Recipe:
    """Imports the two functions, and gives each the arguments that it takes."""
    assert spec.model and spec.inputs
    for name in ("variant", "phase"):
        if getattr(spec.options, name) is not None:
            raise InputError(f"{flag_of(name)} is not for a file with its own functions: give them an --arg")
    arguments = Arguments(spec.options.args)
    functions = load_function(spec.model), load_function(spec.inputs)
    shard_functions = ShardFunctions(import_file(spec.files[0]), arguments)
    load, get_inputs = arguments.bind_all(*functions)
    arguments.check_all_taken(f"{name_of(load)} and {name_of(get_inputs)}")
    return Recipe(load, get_inputs, cast_to=spec.options.dtype, shard_functions=shard_functions)
