"""The torch-xla front end."""

from ttchop.frontends.interface import FrontEnd


class TorchXla(FrontEnd):
    """Traces a model on stock torch-xla's lazy device."""

    exporter = "ttchop.frontends.worker.trace.lazy"


FRONT_END = TorchXla()
