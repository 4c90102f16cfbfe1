"""The worker that runs other programs, so that they end with the build as any worker does."""

import subprocess

from ttchop.targets.harness.messages import Command
from ttchop.workers.channel import Channel


def prepare(channel: Channel) -> None:
    channel.receive(type(None))


def serve(channel: Channel) -> None:
    command: Command = channel.receive(Command)
    with open(command.log, "wb", buffering=0) as log:
        try:
            code = subprocess.call(
                command.arguments, cwd=command.folder, env=command.environ, stdout=log, stderr=log
            )
        except OSError as error:
            log.write(str(error).encode())
            code = 127
    channel.send(code)
