"""Tries a trace with less and less linked, until one holds. The last try is a whole trace."""

from collections.abc import Callable

import torch
from msgspec.structs import replace

from ttchop.frontends.messages import Exported
from ttchop.frontends.worker.trace.lazy import TracePlan
from ttchop.records.kinds import KINDS
from ttchop.records.linking import Linked

_MOST_TRIES = 4
# Linking rests on dynamo's private parts. Only a release with a torch-xla can be held against a whole trace.
_CHECKED_TORCH = "2.9"


def trace_linked(trace: Callable[[TracePlan], Exported], plan: TracePlan) -> Exported:
    """Returns the first try that holds. Its `linked` also has the templates and reasons of those before."""
    if (linking := plan.linking) is None:
        return trace(plan)
    if not torch.__version__.startswith(f"{_CHECKED_TORCH}."):
        note = f"it was traced whole, as linking has been checked only on torch {_CHECKED_TORCH}"
        return replace(trace(replace(plan, linking=None)), linked=Linked(notes=[note]))
    if linking.skeleton and (plan.samples or linking.skeleton.attributes_on_host != plan.attributes_on_host):
        linking = replace(linking, skeleton=None)
    total, stored = Linked(), linking.templates
    for _ in range(_MOST_TRIES):
        made = trace(replace(plan, linking=linking))
        if made.linked is None:  # the process died, or hung as a whole trace would
            if made.export.error and KINDS[made.export.error.kind].hangs:
                return made
            break
        total = _after(total, made.linked)
        if not made.linked.again:
            return replace(made, linked=total)
        if made.linked.again == "whole":
            break
        templates = {key: total.templates.get(key, []) + known for key, known in stored.items()}
        linking = replace(
            linking, templates=total.templates | templates, skeleton=None, refused=total.refused
        )
    whole = Linked(traced=total.traced, refused=total.refused, notes=total.notes, templates=total.templates)
    return replace(trace(replace(plan, linking=None)), linked=whole)


def _after(before: Linked, now: Linked) -> Linked:
    templates = {
        key: found + [one for one in before.templates.get(key, ()) if one not in found]
        for key, found in now.templates.items()
    }
    return replace(
        now,
        templates=before.templates | templates,
        traced=before.traced + now.traced,
        refused=before.refused | ({} if now.from_skeleton and now.again else now.refused),
        notes=before.notes + now.notes,
    )
