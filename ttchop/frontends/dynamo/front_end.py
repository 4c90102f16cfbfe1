"""The dynamo front end as the command sees it."""

import os

from ttchop.deps.variables import BACKEND_PREFIX, variable_parts
from ttchop.frontends.interface import FrontEnd
from ttchop_cache import Store


class Dynamo(FrontEnd):
    """Exports through torch.compile, with a backend of our own that does what Tenstorrent's does."""

    exporter = "ttchop.frontends.dynamo.worker.export"

    def parts(self, store: Store) -> dict[str, str]:
        """Returns the variables with which tt-xla's backend is set, as ours reads them too."""
        return variable_parts(os.environ, (BACKEND_PREFIX,))


FRONT_END = Dynamo()
