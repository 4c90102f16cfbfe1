"""The ways a command ends without an answer. The user's fault and the tool's have their own exit codes."""


class TtchopError(Exception):
    """A failure whose message is complete: it is shown without a traceback."""

    exit_code = 3


class InputError(TtchopError):
    """Bad usage or bad input, which the user can mend."""

    exit_code = 2


class ToolError(TtchopError):
    """ttchop, the toolchain or the machine could not do the job. It says nothing about the model."""


class TargetError(ToolError):
    """The target cannot be used at all, so every model that needs it would end the same way."""
