"""Makes a time limit begin when a hang does, so that a short limit cannot cut off slow but healthy work."""

import os

from ttchop.workers.channel import Channel

_REAL_WAIT = Channel.wait
_LONG_ENOUGH = 1.5  # seconds: more than the limit that a test gives to a load


def _hangs(channel, marker):
    """Waits until a message has come or the file `marker` exists. Returns whether it is the latter."""
    while not os.path.exists(marker):
        if _REAL_WAIT(channel, 0.01):
            return False
    return True


def timed_from(find_marker, real_receive):
    """Returns a `Channel.receive` whose timeout counts only while the file that `find_marker` names exists.

    The code that hangs makes the file first. It is removed when the timeout strikes.
    """

    def receive(channel, expected, timeout=None):
        if timeout is None or not (marker := find_marker()):
            return real_receive(channel, expected, timeout)
        try:
            return real_receive(channel, expected, timeout if _hangs(channel, marker) else None)
        except TimeoutError:
            os.unlink(marker)
            raise

    return receive


def waiting_for(find_marker, real_wait):
    """Returns a `Channel.wait` that comes back empty only after a hang, and once it has lasted a while."""

    def wait(channel, timeout):
        if not (marker := find_marker()):
            return real_wait(channel, timeout)
        if not _hangs(channel, marker) or real_wait(channel, _LONG_ENOUGH):
            return True
        os.unlink(marker)
        return False

    return wait
