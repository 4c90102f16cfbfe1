"""The sim target. docs/simulator.md describes its two routes.

A plugin that can open a simulator is a PJRT target like any other. With one that cannot, a program is tested
on the mock, translated into a script, and run by the `ttnn` wheel that `ttchop setup sim` installs.
"""

from ttchop.targets.sim.backend import BACKEND

__all__ = ["BACKEND"]
