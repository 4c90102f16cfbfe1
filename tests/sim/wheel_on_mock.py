"""Runs scripts on the mock card of the real `ttnn` wheel, which checks each call and computes nothing."""

import os

from tests.targets.programs import ADD, job
from ttchop.deps.variables import MOCK_DESCRIPTOR
from ttchop.ir.translate.script import translate
from ttchop.targets.skipped_kernels import SkippedKernels
from ttchop.targets.ttnn_wheel import wheel_in
from ttchop.targets.wheel.session import wheel_environment
from ttchop.targets.wheel.worker.runtime import Runtime, StoppedError


def ttnn_of(pool, source, **fields):
    """The TTNN IR that the real compiler makes of a program."""
    result = pool.submit(job(source, depth="compile", **fields)).result()
    assert result.verdict.kind is None, result.verdict.message
    return result.blobs[result.verdict.ttnn].decode()


class WheelOnMock:
    def __init__(self, home, pool, folder):
        self._wheel, self._folder, self._runtime = wheel_in(home), folder, None
        with pool.reserve_device() as plugins:
            card = plugins[MOCK_DESCRIPTOR]
        kernels = home.parent / "wheel-kernels"
        kernels.mkdir(exist_ok=True)
        building = wheel_environment(self._wheel, os.environ, kernels / "cache")
        building |= {MOCK_DESCRIPTOR: card, "TT_METAL_SLOW_DISPATCH_MODE": "1"}

        def add(skipping):
            self.environ = building | skipping
            self.run(ttnn_of(pool, ADD))
            self.close()

        SkippedKernels(building, kernels, folder).set_up(add)

    def run(self, ttnn):
        """Returns the ops that ran. Raises StoppedError at a refusal, or at a result unlike the IR's."""
        script = translate(ttnn)
        self._runtime = self._runtime or Runtime(self._wheel.python, self.environ, self._folder)
        try:
            self._runtime.start(script, self._folder, fetch=False)
            ops = {call.op for call, _ in self._runtime.calls(script)}
            self._runtime.results(script)
        except StoppedError:
            self.close()
            raise
        return ops

    def close(self):
        if self._runtime:
            self._runtime.close()
            self._runtime = None
