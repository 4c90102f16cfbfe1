"""Says when installing the `ttnn` wheel would get a program its verdict."""

import re

from ttchop.records.run import Analysis
from ttchop.targets.ttnn_wheel import NEEDS_WHEEL, RUNTIME_COMMAND

INSTALL_STEP = f"Run `{RUNTIME_COMMAND}`, which installs a runtime that can judge it, and build again."
_FOR_THE_WHEEL = re.compile(
    f"{NEEDS_WHEEL}|its tensors take|not linked in this libtt|find dylib|crashes on a convolution"
)


def needs_wheel(message: str, analysis: Analysis) -> bool:
    """Returns whether a test that is inconclusive with this message is so for want of the wheel."""
    target = analysis.target_info
    on_mock = target.tenstorrent_code and not target.executes_kernels
    return on_mock and "ttnn" not in analysis.toolchain.parts and bool(_FOR_THE_WHEEL.search(message))
