"""Turns the memory account off in the target's worker, so that the runtime's allocator has to decide."""

import sys

if "ttchop.targets.wheel.worker.main" in sys.orig_argv:
    from ttchop.ir import memory

    memory.account_of = lambda ttnn, trace_bytes: None
