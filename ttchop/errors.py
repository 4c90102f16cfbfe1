"""The ways a command ends without an answer. The user's fault and the tool's have their own exit codes."""

import errno

# These are the machine's doing wherever they strike. Any other OSError that no code expected is a bug.
_MACHINE_ERRNOS = (
    *(errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EIO, errno.ESTALE),
    *(errno.EACCES, errno.EPERM, errno.EPIPE),
    *(errno.ENOMEM, errno.EAGAIN, errno.EMFILE, errno.ENFILE),
)


UNDECIDED_EXIT_CODE = 4  # nothing failed, and the evidence falls short of a pass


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


def describe_error(error: Exception, where: str = "ttchop itself") -> str:
    """Returns the message for any error, as valid Unicode. A bug in `where` gets its traceback."""
    import traceback  # here, as every command imports this module at its start

    from ttchop_cache import StoreError

    if isinstance(error, TtchopError | StoreError):
        text = str(error)
    elif isinstance(error, MemoryError):
        text = "this machine is out of memory"
    elif isinstance(error, OSError) and error.errno in _MACHINE_ERRNOS:
        text = str(error)
    else:
        text = f"a fault in {where}:\n{''.join(traceback.format_exception(error))}"
    return text.encode(errors="backslashreplace").decode()


def exit_code_of(error: Exception) -> int:
    """Returns the exit code for any error. It is never Python's own 1, which says that the model fails."""
    return error.exit_code if isinstance(error, TtchopError) else ToolError.exit_code
