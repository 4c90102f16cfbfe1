"""What makes a stored export stale and what does not, by comparing states directly (states.py).

In each case the word ON is a switch. It is in a function's body, where the rule for imports does not see it,
unless the case is about that rule.
"""

import json
import re
import sys
from pathlib import Path

import pytest

from tests.engine.project import BAD, GOOD, install, net

pytestmark = pytest.mark.slow

IMPORTS = "the code that runs as your files are imported changed"
ATTRIBUTE = "attribute Suspect.on changed"
TOP = """\
import collections, contextvars, enum, functools, io, itertools
import logging, re, threading, types, weakref
"""
LIBRARY = """
import torch
OPTIONS, FLAG = {}, 0
class Config:
    mode, table = 0, {}
    def method(self, on=0):
        return on
class Layer(torch.nn.Module):
    def forward(self, x):
        return OPTIONS.get("on") or FLAG or getattr(Config(), "MODE".lower()) or Config().method()
def activation(on):
    return lambda x: on
"""


def case(condition, cause, init="pass", top="", **files):
    body = f"{BAD} if torch.compiler.is_compiling() and ({condition}) else {GOOD}"
    return {"model": net(body, TOP + top, init), **files}, cause


def held(value, after="", top=""):
    """A value that the module holds."""
    return case("self.on is None", ATTRIBUTE, f"self.on = {value}\n{after}", top)


def in_library(init, cause):
    return case("self.inner(x)", cause, f"self.inner = layers.Layer()\n{init}", "import layers")


WEIGHT = "nn.Parameter(torch.ones(2))"
SETTINGS = "MODE = 0\nTABLE = {}\ndef read(): return MODE"
MLIR = "from jaxlib.mlir import ir"
HIDES = "class Hides:\n    def __reduce__(self): return Hides, ()"
CHANGES = {
    # The call's state
    "number": held("ON"),
    "type_of_a_number": held("[1, 1.0][ON]"),
    "deep": held("ON", "for _ in range(3000): self.on = [self.on]"),
    "table": held("{torch.device('cpu'): 0}, ON"),
    "order_of_a_table": held("dict(sorted({1: 0, 2: 0}.items(), reverse=bool(ON)))"),
    "moved_to_the_end": held("collections.OrderedDict(a=0, b=0)", "if ON: self.on.move_to_end('a')"),
    "default_of_a_table": held("collections.defaultdict([int, list][ON])"),
    "limit_of_a_queue": held("collections.deque(maxlen=1 + ON)"),
    "set": held("{(1, ON), 'a'}"),
    "iterator": held("itertools.repeat(ON)"),
    "pattern": held("re.compile('a', ON * re.I)"),
    "array": held("__import__('numpy').full(3, ON)"),
    "random_generator": held("torch.Generator().manual_seed(ON)"),
    "thread_local": held("threading.local()", "self.on.value = ON"),
    "context_variable": held("contextvars.ContextVar('on')", "self.on.set(ON)"),
    "event": held("threading.Event()", "if ON: self.on.set()"),
    "log_level": held("logging.getLogger('mine.part')", "if ON: self.on.parent.setLevel(10)"),
    "stream": held("io.StringIO(str(ON))"),
    "weak_reference": held("weakref.ref(KEPT)", "KEPT.add(ON)", "KEPT = set()"),
    "slot": held(
        "Slots()",
        "self.on.__class__.put(self.on, ON)",
        "class Slots:\n    __slots__ = ('__on',)\n    def put(self, on): self.__on = on",
    ),
    "hidden_from_pickle": held("Hides()", "self.on.value = ON", HIDES),
    "two_underscores": held("types.SimpleNamespace(__version__=ON)"),
    "partial": held("functools.partial(torch.roll, shifts=ON)"),
    "member_of_an_enum": held("list(Mode)[ON]", top="Mode = enum.Enum('Mode', 'A B')"),
    "arguments_of_torchs_decorator": held("torch.autocast('xla', enabled=bool(ON))(abs)"),
    "lambdas_on_one_line": held("[lambda x: x.tanh(), lambda x: x.sin()][ON]"),
    "functions_of_one_name": held("0", "def f(): return 0\nif ON:\n    def f(): return 1\nself.on = f"),
    "the_same_object": held("[[], []]", "if ON: self.on[1] = self.on[0]"),
    "attribute_of_a_weight": held(WEIGHT, "self.on.mark = ON"),
    "requires_grad": held(f"{WEIGHT}.requires_grad_(bool(ON))"),
    "hook_of_a_weight": held(WEIGHT, "if ON: self.on.register_hook(abs)"),
    "tied_weights": held(
        WEIGHT, f"self.tied = self.on\ndel self.on\nself.on = self.tied if ON else {WEIGHT}"
    ),
    "a_users_module": case(
        "self.on is None",
        "global settings.MODE changed",
        "self.on = settings\nsettings.MODE = ON",
        "import settings",
        settings=SETTINGS,
    ),
    "hook": case(
        "0", "attribute Suspect._forward_hooks changed", "self.register_forward_hook(lambda *_, on=ON: None)"
    ),
    "backward_hook": case(
        "0", "attribute Suspect._backward_hooks changed", "if ON: self.register_full_backward_hook(print)"
    ),
    "hook_for_all": case(
        "0",
        "a hook for all modules changed",
        "if ON: nn.modules.module.register_module_forward_hook(lambda *_: None)",
    ),
    "class_attribute": case("self.on", "class Suspect changed", "Suspect.on = ON"),
    "special_attribute": case("0", "class Suspect changed", "Suspect.__version__ = ON"),
    "base_class": case(
        "isinstance(self, A)", "class Suspect changed", "if ON: Suspect.__bases__ += (A,)", "class A: pass"
    ),
    "virtual_base": case(
        "isinstance(self, A)",
        "class A changed",
        "if ON: A.register(Suspect)",
        "class A(__import__('abc').ABC): pass",
    ),
    "default": case("f()", "global model.f changed", "f.__defaults__ = (ON,)", "def f(on=0): return on"),
    "remembered_result": case(
        "f(0)",
        "global model.f changed",
        "M[0] = ON; f(0); M[0] = 0",
        "M = [0]\nf = functools.lru_cache(8)(lambda at: M[at])",
    ),
    "tensor_in_a_global": case(
        "KEPT[0][1]", "global model.KEPT changed", "KEPT.append(torch.tensor([0, ON]))", "KEPT = []"
    ),
    **{
        name: case(
            condition, f"global settings.{member} changed", f"import settings\n{init}", top, settings=SETTINGS
        )
        for name, condition, member, init, top in [
            ("global", "settings.MODE", "MODE", "settings.MODE = ON", "import settings"),
            ("global_of_a_helper", "read()", "MODE", "settings.MODE = ON", "from settings import read"),
            (
                "computed_name",
                "getattr(settings, 'table'.upper())",
                "TABLE",
                "settings.TABLE[0] = ON",
                "import settings",
            ),
            (
                "import_in_a_function",
                "f()",
                "MODE",
                "settings.MODE = ON",
                "def f():\n    from settings import MODE\n    return MODE",
            ),
        ]
    },
    "built_in": case("mode", "global builtins.mode changed", "__import__('builtins').mode = ON"),
    "object_put_into_torch": case("torch.mine['on']", "global torch.mine changed", "torch.mine = {'on': ON}"),
    "patched_function": case(
        "nn.functional.softsign",
        "global torch.nn.functional.softsign changed",
        "if ON: nn.functional.softsign = torch.sin",
    ),
    "patched_method": case(
        "-x is x", "class Tensor changed", "if ON: torch.Tensor.__neg__ = torch.Tensor.abs"
    ),
    "closure_of_a_patch": case(
        "-x is x", "class Tensor changed", "on = ON\ntorch.Tensor.__neg__ = lambda x: x * on"
    ),
    "arguments_of_a_patch": case(
        "-x is x", "class Tensor changed", "torch.Tensor.__neg__ = functools.partialmethod(torch.mul, ON)"
    ),
    "native_setting": case(
        "0", "torch's setting cudnn_benchmark changed", "torch.backends.cudnn.benchmark = bool(ON)"
    ),
    "autocast": case(
        "0", "the setting for autocast on XLA changed", "torch.set_autocast_enabled('xla', bool(ON))"
    ),
    "variable": case("os.environ['OWN']", "variable OWN changed", "os.environ['OWN'] = str(ON)"),
    "librarys_registry": in_library("layers.OPTIONS['on'] = ON", "global layers.OPTIONS changed"),
    "librarys_flag": in_library("layers.FLAG = ON", "global layers.FLAG changed"),
    "librarys_flag_from_a_list": case(
        "any(getattr(layers, name) for name in ('FLAG', 'OPTIONS'))",
        "global layers.FLAG changed",
        "layers.FLAG = ON",
        "import layers",
    ),
    "librarys_class_attribute": in_library("layers.Config.mode = ON", "class Config changed"),
    "librarys_class_table": in_library("layers.Config.table['on'] = ON", "class Config changed"),
    "librarys_default": in_library("layers.Config.method.__defaults__ = (ON,)", "class Config changed"),
    "librarys_closure": in_library(
        "del self.inner; self.inner = layers.activation(ON)", "attribute Suspect.inner changed"
    ),
    # The user's code
    "function_that_ran": case("f()", "function model.f changed", top="def f(): return ON"),
    "function_outside_sys_modules": case(
        "self.f()",
        "function <run_path>.f changed",
        "self.f = __import__('runpy').run_path(__file__.replace('model.py', 'part.py'))['f']",
        part="def f(): return ON",
    ),
    "special_method": case(
        "self.on is None", "class C changed", "self.on = C()", "class C:\n    def __len__(self): return ON"
    ),
    "statement": case(
        "0", IMPORTS, top="import locale\nlocale.setlocale(locale.LC_TIME, ['C', 'C.UTF-8'][ON])"
    ),
    "decorator": case("0", IMPORTS, top="@torch.autocast('xla', enabled=bool(ON))\ndef f(): pass"),
    "statement_of_another_file": case("0", IMPORTS, top="import part", part="__version__ = ON"),
    "function_that_an_import_calls": case(
        "0", IMPORTS, top="import part\npart.f()", part="def f(): return ON"
    ),
    "file_that_an_import_reads": case(
        "0", IMPORTS, top="open(__file__.replace('model.py', 'data.py')).read()", data="ON"
    ),
    "file_that_an_import_finds": case(
        "0", IMPORTS, top="os.path.exists(__file__.replace('model.py', 'mark1.py'))", markON=""
    ),
    "import_that_failed": case(
        "__import__('importlib').util.find_spec('fast1')", "import fast1 changed", fastON=""
    ),
}
NO_CHANGES = {
    "weights": held("nn.Parameter(torch.full([2], float(ON)))"),
    "function_that_did_not_run": case("self.on is None", "", "self.on = f", "def f(): return ON"),
    "forward_of_a_child": case(
        "0", "", "self.on = C()", "class C(nn.Module):\n    def forward(self): return ON"
    ),
    "docstrings": case(
        "f()", "", "self.on = C()", "class C:\n    'ON'\n@functools.cache\ndef f():\n    'ON'"
    ),
    "hooks_elsewhere": case(
        "0", "", "if ON: nn.ReLU().register_forward_hook(print)\nself.register_forward_hook(lambda *_: None)"
    ),
    "native_methods": case("0", "", "self.on = vars(torch._C.Graph)['nodes'], ir.Type.parse", MLIR),
    "global_that_no_code_names": case("0", "", "KEPT.append(ON)", "KEPT = []"),
}
OPAQUE = {
    "generator": held("(one for one in [1])"),
    "native_object": held("__import__('hashlib').sha256()"),
}


@pytest.fixture(scope="module")
def reasons(shared):
    """By case: the reasons after its switch is turned, and after a move to another folder with a comment."""
    install(shared, layers=LIBRARY)
    shared.env["PYTHONPATH"] += f":{Path(__file__).parents[2]}"
    cases = {}
    for name, (files, _) in (CHANGES | NO_CHANGES | OPAQUE).items():
        for folder, on, comment in (("a", "0", ""), ("b", "1", ""), ("c/d", "0", "# a comment\n\n")):
            for file, text in files.items():
                text = comment * (file != "data") + re.sub(r"\bON\b", on, text)
                shared.write(f"{name}/{folder}/{file.replace('ON', on)}.py", text)
        cases[name] = [str(shared.path / name / one / "model.py") for one in ("a", "b", "c/d")]
    shared.write("cases.json", json.dumps(cases))
    return shared.run(sys.executable, "-P", "-m", "tests.engine.states", "cases.json").json()


@pytest.mark.parametrize("name", CHANGES)
def test_the_change_is_named_and_a_comment_or_another_folder_is_none(reasons, name):
    turned, moved = reasons[name]
    assert CHANGES[name][1] in turned
    assert moved == []


@pytest.mark.parametrize("name", NO_CHANGES)
def test_what_cannot_shape_the_export_is_no_change(reasons, name):
    assert reasons[name] == [[], []]


@pytest.mark.parametrize(
    ("name", "kind"), [("generator", "builtins.generator"), ("native_object", "_hashlib.HASH")]
)
def test_what_cannot_be_taken_apart_is_a_miss(reasons, name, kind):
    assert reasons[name][1] == [f"attribute Suspect.on holds a {kind}, which cannot be compared"]
