"""Which of a model's modules get a template."""

from types import SimpleNamespace

import pytest

from ttchop.engine.caches.link_cache import linkable_children
from ttchop.records.capture import FUNCTION_PART, Call, Group

LIBRARY, TORCH = {"class": "library.Part"}, {"class": "torch.nn.Sequential"}
USERS = {"class": "model.Part", f"{FUNCTION_PART}forward": "1"}


def linkable(*modules):
    """Takes (path, parts, ATen calls) for each module below a large root. Like ones share a key."""
    calls, groups = [], {}
    for path, parts, size in (("full_model", USERS, 1000), *modules):
        paths = [call.path for call in calls]
        caller = paths.index(path.rpartition(".")[0] or "full_model") if calls else None
        calls.append(Call(path, key := f"{parts} {size}", caller))
        groups[key] = Group(parts, None, b"x = op\n" * size)
    return list(linkable_children(SimpleNamespace(calls=calls, groups=groups), 0))


@pytest.mark.parametrize(
    ("modules", "expected"),
    [
        ([("a", LIBRARY, 30), ("b", LIBRARY, 30), ("c", LIBRARY, 30)], ["a", "b", "c"]),
        ([("small", LIBRARY, 30), ("large", LIBRARY, 200), ("own", USERS, 2)], ["large", "own"]),
        ([("steps", TORCH, 200)], []),
        ([("nearly_all", USERS, 990)], []),
        ([("body", LIBRARY, 500), ("body.a", LIBRARY, 200), ("body.b", LIBRARY, 200)], ["body.a", "body.b"]),
        (
            [("stage", LIBRARY, 300), ("stage.mlp", LIBRARY, 60), ("stage.mlp.own", USERS, 2)],
            ["stage.mlp.own"],
        ),
    ],
    ids=["repeated", "single", "torchs", "saves-nothing", "has-repeats", "calls-the-users-code"],
)
def test_a_module_gets_a_template_if_that_saves_tracing(modules, expected):
    assert linkable(*modules) == expected
