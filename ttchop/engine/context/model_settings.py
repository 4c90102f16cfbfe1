"""Gives a model's tests the compile options and the variables that its own code sets, as a card would."""

import dataclasses
import os

from msgspec.structs import replace

from ttchop.deps.variables import MESH_DESCRIPTOR, MOCK_DESCRIPTOR, belongs_to_command, is_withheld
from ttchop.engine.context.model_build import ModelBuild
from ttchop.records.capture import ModelSettings
from ttchop.records.compile_options import usable_options
from ttchop.records.targets import Target


def with_settings(build: ModelBuild, settings: ModelSettings) -> ModelBuild:
    """Returns the build with the model's settings, or the same object if they change nothing.

    An --option wins over the model's of that name. The model's variables win over the shell's, as they would
    in its own process.
    """
    options = build.spec.options
    options = replace(
        options, compile_options=usable_options(settings.compile_options) | options.compile_options
    )
    variables = {
        name: value
        for name, value in sorted(settings.variables.items())
        if value != os.environ.get(name) and _reaches_tests(name)
    }
    if not variables and options == build.spec.options:
        return build
    target = build.session.target(options, variables)
    if _files_of(target) != _files_of(build.target):  # the build key cannot see the files that they name
        build.state.reusable = False
    return dataclasses.replace(build, spec=replace(build.spec, options=options), target=target)


def _reaches_tests(name: str) -> bool:
    """Returns whether a variable may shape a test. Which card to use is not the model's to say."""
    return name in (MOCK_DESCRIPTOR, MESH_DESCRIPTOR) or not (is_withheld(name) or belongs_to_command(name))


def _files_of(target: Target) -> dict[str, str]:
    return {name: value for name, value in target.parts.items() if not name.startswith("$")}
