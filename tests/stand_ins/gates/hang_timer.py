"""Makes a time limit begin when a hang does, so that a short limit cannot cut off slow but healthy work."""

import os
import select


def timed_from(marker, real_receive):
    """Returns a `Channel.receive` whose timeout counts only while the file `marker` exists.

    The code that hangs makes the file first. It is removed when the timeout strikes.
    """

    def receive(channel, expected, timeout=None):
        while timeout is not None and not os.path.exists(marker):
            if select.select([channel.connection], [], [], 0.01)[0]:
                timeout = None
        try:
            return real_receive(channel, expected, timeout)
        except TimeoutError:
            os.unlink(marker)
            raise

    return receive
