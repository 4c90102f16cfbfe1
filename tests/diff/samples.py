"""Two nights of a suite, between which each model meets another fate."""

from msgspec.structs import replace

from tests.report import records
from tests.runs.samples import CBRT, FALLBACK, MEMORY, net, retooled
from ttchop.records.module_paths import ROOT
from ttchop.records.run import Provenance

EDITED = Provenance(files={"model.py": "2"}, functions={"model.py::Suspect.forward": "2"})
UNEDITED = Provenance(files={"model.py": "1"}, functions={"model.py::Suspect.forward": "1"})
BROKEN = {"error": "ImportError: no module named timm", "exit_code": 2}


def suite(**models):
    """The models of a suite. Each is an analysis, or the fields of a model without one."""
    return [
        records.model(None, name, **one) if isinstance(one, dict) else records.model(one, name)
        for name, one in models.items()
    ]


def nights():
    """The models of the old night and of the new one, which has another torch."""
    stuck = net({ROOT: ("Net", MEMORY)})
    old = {
        "edited": records.passing(provenance=UNEDITED),
        "stuck": stuck,
        "twin": stuck,
        "mended": net({"b": ("B", replace(CBRT, message="no longer seen"))}),
    }
    new = {
        "fresh": net({"z": ("Z", FALLBACK)}),
        "edited": records.failing(provenance=EDITED),
        "stuck": stuck,
        "twin": stuck,
        "mended": net({"b": "B"}),
    }
    upgraded = {
        name: retooled(one, parts=one.toolchain.parts | {"torch": "2.10"}) for name, one in new.items()
    }
    return suite(**old), suite(**upgraded)
