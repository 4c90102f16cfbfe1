"""ttchop's own version of what models use from tt-xla's `tt_torch`, for where that is not installed.

`worker/` is imported only under the name `tt_torch` (frontends/worker/load/tt_helpers.py). It is part of the
model, as any library is: dynamo reads it, its calls are accounted for, and its errors are the model's.
"""
