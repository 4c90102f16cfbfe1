import sys

import pytest


@pytest.fixture(scope="module")
def tt_helpers():
    """Offers our tt_torch in this process, as a model's worker does. Later tests must find none installed."""
    from ttchop.frontends.worker.load.tt_helpers import offer_tt_helpers
    from ttchop.frontends.worker.patches import Torch

    with pytest.MonkeyPatch.context() as patch, Torch.FIND_OP.replaced(Torch.FIND_OP.get()):
        patch.setattr(sys, "meta_path", list(sys.meta_path))
        offer_tt_helpers()
        yield
    for name in [name for name in sys.modules if name.partition(".")[0] == "tt_torch"]:
        del sys.modules[name]
