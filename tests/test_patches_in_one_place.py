"""Only frontends/worker/patches.py changes torch or torch-xla."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "ttchop"
PATCHES = PACKAGE / "frontends/worker/patches.py"
VENDORS = ("torch", "torch_xla", "_XLAC", "functorch")
SETTERS = ("setattr", "delattr", "patch", "patch.object", "patch.multiple", "patch.dict")
RULE_TABLES = ("trace_rules", "skip_code")


def root(node):
    """The name that a chain of attributes, items and calls begins with, or the first word of a string."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        if isinstance(node, ast.Call):
            node = node.args[0] if ast.unparse(node.func) in ("vars", "getattr") else node.func
        else:
            node = node.value
    return str(node.value).partition(".")[0] if isinstance(node, ast.Constant) else getattr(node, "id", None)


def changes(source):
    """Each expression that sets an attribute or an item of torch's, or that names dynamo's rule tables."""
    nodes = list(ast.walk(ast.parse(source)))
    theirs = set(VENDORS)
    for node in nodes:
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            if (getattr(node, "module", None) or alias.name).partition(".")[0] in VENDORS:
                theirs.add(alias.asname or alias.name)
        if (
            isinstance(node, ast.Assign)
            and isinstance(node.value, ast.Attribute)
            and root(node.value) in theirs
        ):
            theirs |= {one.id for one in node.targets if isinstance(one, ast.Name)}
    for node in nodes:
        stored = isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load)
        setter = isinstance(node, ast.Call) and ast.unparse(node.func).removeprefix("mock.") in SETTERS
        if (
            (stored and root(node) in theirs)
            or (setter and root(node.args[0]) in theirs)
            or (isinstance(node, ast.alias | ast.Attribute) and ast.unparse(node).endswith(RULE_TABLES))
        ):
            yield ast.unparse(node)


@pytest.mark.parametrize(
    "source",
    [
        "torch._dynamo.config.verbose = True",
        "from torch import nn\nnn.GRU = None",
        "import torch.fx as fx\nreal, fx.Graph.erase_node = None, None",
        "from torch_xla import _XLAC\ndel _XLAC._xla_sync_multi",
        "from torch._ops import OperatorBase\nsetattr(OperatorBase, 'py_impl', None)",
        "patch.object(torch.autograd, 'grad', None)",
        "mock.patch('torch.add', None)",
        "vars(torch)['add'] = None",
        "config = torch._dynamo.config\nconfig.verbose = True",
        "from torch._dynamo import trace_rules",
    ],
)
def test_a_change_is_recognised(source):
    assert len(list(changes(source))) == 1


def test_no_other_file_changes_torch():
    files = sorted(set(PACKAGE.rglob("*.py")) - {PATCHES})
    assert [(path.name, one) for path in files for one in changes(path.read_text())] == []
