"""Chooses how an export goes through torch.compile with our backend: whole, linked, or from its skeleton."""

from ttchop.frontends.dynamo.worker.link.export import LinkedExport
from ttchop.frontends.dynamo.worker.link.relink import RelinkedExport
from ttchop.frontends.dynamo.worker.whole import WholeExport
from ttchop.frontends.worker.trace.lazy import LazyExport, TracePlan


class DynamoExport(WholeExport):
    """The front end's exporter."""

    @classmethod
    def kind_for(cls, plan: TracePlan) -> type[LazyExport]:
        if plan.linking is None:
            return cls
        return RelinkedExport if plan.linking.skeleton else LinkedExport


EXPORTER = DynamoExport
