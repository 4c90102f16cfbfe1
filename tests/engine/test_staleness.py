"""Changes that turn a passing model into a failing one, through the command and with real traces.

CI builds a few of them, and `make test-full` all, in each set-up. What the walk of a call's state sees is
tested in one process (test_states.py), and so is what the recorder sees (tests/deps).
"""

import json
import os
import py_compile
from fnmatch import fnmatch
from functools import partial
from typing import NamedTuple

import pytest

from tests.engine.project import BAD, GOOD, Project, failures, install, net, work
from tests.stored import search
from tests.workspace import WITHOUT_RESIDENTS

pytestmark = pytest.mark.slow


BY_FLAG = f"{BAD} if {{}} else {GOOD}"
ON_XLA = f"({{}}) if x.device.type == 'xla' else {GOOD}"
HERE = "from pathlib import Path\nHERE = Path(__file__).parent"
CUSTOM_OP = """
import torch
library = torch.library.Library("mine", "DEF")
library.define("apply(Tensor x) -> Tensor")
library.impl("apply", lambda x: {}, "CompositeImplicitAutograd")
"""
XLA_KERNEL = f"""
import torch
library = torch.library.Library("mine", "DEF")
library.define("apply(Tensor x) -> Tensor")
def good(x):
    return {GOOD}
def bad(x):
    return {BAD}
library.impl("apply", good, "CompositeImplicitAutograd")
"""
WITH_KERNEL = XLA_KERNEL + 'library.impl("apply", {}, "AutogradXLA")'
POOL = "from concurrent.futures import ThreadPoolExecutor\nPOOL = ThreadPoolExecutor(1)"


WEIGHT, BUFFER = "nn.Parameter(torch.ones(32, 32))", "self.register_buffer('on', torch.tensor([ON]))"
WITH_A_SWITCH = f"""
from settings import on as read
CPU, WEIGHTS = torch.device("cpu"), []
class Scan(torch.autograd.Function):
    forward = staticmethod(lambda context, x: -x)
    backward = staticmethod(lambda context, x: {BAD})
"""


def if_on_xla(condition):
    return ON_XLA.format(BY_FLAG.format(condition))


BY_VERSION = net(if_on_xla("{0}.__version__ > 1"), "import {0}")


def helper(expression):
    return f"def apply(x):\n    return {expression}\n"


WITH_A_BACKWARD = """
import ops
class Function(torch.autograd.Function):
    forward = staticmethod(lambda context, x: -x)
    backward = staticmethod(lambda context, x: ops.apply(x))
"""


class Change(NamedTuple):
    model: str
    before: dict
    after: dict  # a file's new text, or None to delete it. "site/" is installed, "$NAME" a variable
    cause: str
    options: dict = {}  # noqa: RUF012


def switch(body, init, cause="attribute Suspect.on changed", **options):
    """A change of `ON`, which only the constructor reads, and which changes nothing on the CPU."""
    before, after = ({"settings.py": f"def on(): return {on}"} for on in (0, 1))
    return Change(net(body, WITH_A_SWITCH, f"ON = read()\n{init}"), before, after, cause, options)


def backward_helper(body, init="pass", **options):
    """An edit to a function that only autograd's engine comes to."""
    before, after = ({"ops.py": helper(expression)} for expression in (GOOD, BAD))
    return Change(net(body, WITH_A_BACKWARD, init), before, after, "function ops.apply changed", options)


CHANGES = {
    "helper": Change(
        net("ops.apply(x)", "import ops"),
        {"ops.py": helper(GOOD)},
        {"ops.py": helper(BAD)},
        "function ops.py::apply changed",
    ),
    "xla_helper": Change(
        net(ON_XLA.format("ops.apply(x)"), "import ops"),
        {"ops.py": helper(GOOD)},
        {"ops.py": helper(BAD)},
        "function ops.apply changed",
    ),
    "xla_import": Change(
        net(ON_XLA.format("__import__('late').apply(x)")),
        {"late.py": helper(GOOD)},
        {"late.py": helper(BAD)},
        "file late.py changed",
    ),
    "xla_file": Change(
        net(ON_XLA.format(BY_FLAG.format("(HERE / 'mode').read_text() == 'b'")), HERE),
        {"mode": "a"},
        {"mode": "b"},
        "file mode changed",
    ),
    "xla_variable": Change(
        net(ON_XLA.format(BY_FLAG.format("os.getenv('ON_DEVICE')"))),
        {},
        {"$ON_DEVICE": "1"},
        "variable ON_DEVICE is now set",
    ),
    "xla_alias_of_the_device": switch(
        f"where = x.device\nreturn {GOOD} if where == CPU or not self.on else {BAD}", "self.on = ON"
    ),
    "xla_global_of_a_thread": Change(
        net(if_on_xla("POOL.submit(settings.read).result()"), f"import settings\n{POOL}", "settings.put()"),
        {"settings.py": "def read(): return ON\ndef put(): global ON; ON = 0"},
        {"settings.py": "def read(): return ON\ndef put(): global ON; ON = 1"},
        "global settings.ON changed",
    ),
    "xla_file_of_a_thread": Change(
        net(if_on_xla("POOL.submit((HERE / 'on').read_text).result()"), f"{HERE}\n{POOL}"),
        {"on": ""},
        {"on": "1"},
        "file on changed",
    ),
    "xla_random_generator": Change(
        net(if_on_xla("torch.rand(()) > 0.6"), "from settings import on", load="model.on = on()").replace(
            "return self.block(", "torch.default_generator.manual_seed(self.on)\n        return self.block("
        ),
        {"settings.py": "def on(): return 0"},
        {"settings.py": "def on(): return 1"},
        "the random generator of torch changed",
        {"all_modules": True},
    ),
    "xla_attribute_that_the_pass_resets": switch(
        f"on, self.on = self.on, 0\nreturn {if_on_xla('on')}", "self.on = ON"
    ),
    "xla_requires_grad": switch(
        if_on_xla("WEIGHTS[0].requires_grad"),
        f"self.on = {WEIGHT}.requires_grad_(bool(ON))\nWEIGHTS.append(self.on)",
        "global model.WEIGHTS changed",
    ),
    "xla_value_of_a_buffer": switch(if_on_xla("self.on[0].item()"), BUFFER, "a tensor's value changed"),
    "xla_value_that_the_cpu_reads_too": switch(
        f"on = self.on.item()\nreturn {if_on_xla('on')}", BUFFER, "a tensor's value changed"
    ),
    "xla_value_of_a_global": switch(
        if_on_xla("WEIGHTS[0][1].item()"),
        "WEIGHTS.append(torch.tensor([0, ON]))",
        "global model.WEIGHTS changed",
    ),
    "backward_hook": switch(
        GOOD,
        f"if ON: self.register_full_backward_hook(lambda _, given, __: ({BAD.replace('x.', 'given[0].')},))",
        "attribute Suspect._backward_hooks changed",
        backward=True,
    ),
    "hook_of_a_weight": switch(
        "x * self.on", f"self.on = {WEIGHT}\nif ON: self.on.register_hook(lambda x: {BAD})", backward=True
    ),
    "gradient_branch": switch(
        f"Scan.apply(x) if self.on and x.requires_grad else {GOOD}", "self.on = ON", backward=True
    ),
    "unfrozen_weight": switch(
        "x + Scan.apply(self.on)", f"self.on = {WEIGHT}.requires_grad_(bool(ON))", backward=True
    ),
    "helper_of_a_backward_hook": backward_helper(
        "-x", "self.register_full_backward_hook(lambda _, given, __: (ops.apply(given[0]),))", backward=True
    ),
    "helper_of_a_backward_function": backward_helper("Function.apply(x)", backward=True),
    "helper_of_a_gradient_in_the_forward_pass": backward_helper(
        f"if x.is_cpu: return {GOOD}\nwith torch.inference_mode(False):\n"
        "    x = x.clone().requires_grad_()\n    return torch.autograd.grad(Function.apply(x), x, x)[0]"
    ),
    "xla_new_kernel": Change(
        net("torch.ops.mine.apply(x)", "import ops"),
        {"ops.py": XLA_KERNEL},
        {"ops.py": WITH_KERNEL.format("bad")},
        "file ops.py changed",
    ),
    "xla_other_kernel": Change(
        net("torch.ops.mine.apply(x)", "import ops"),
        {"ops.py": WITH_KERNEL.format("lambda x: good(x)")},
        {"ops.py": WITH_KERNEL.format("bad") + "\nunused = lambda x: good(x)"},
        "file ops.py changed",
    ),
    "monkeypatch": Change(
        net("torch.nn.functional.softsign(x)", "import patches"),
        {"patches.py": ""},
        {"patches.py": f"import torch\ntorch.nn.functional.softsign = lambda x: {BAD}"},
        "file patches.py changed",
    ),
    "config": Change(
        net(BY_FLAG.format("self.on"), f"import json\n{HERE}", "self.on = json.load(open(HERE / 'c.json'))"),
        {"c.json": "false"},
        {"c.json": "true"},
        "file c.json changed",
    ),
    "absent_file": Change(
        net(BY_FLAG.format("(HERE / 'extra').exists()"), HERE), {}, {"extra": ""}, "file extra now exists"
    ),
    "deleted_file": Change(
        net(BY_FLAG.format("not os.path.isfile(HERE / 'extra')"), HERE),
        {"extra": ""},
        {"extra": None},
        "file extra is gone",
    ),
    "listing": Change(
        net(BY_FLAG.format("len(list((HERE / 'parts').glob('*.txt'))) > 1"), HERE),
        {"parts/a.txt": ""},
        {"parts/b.txt": ""},
        "folder parts has other entries",
    ),
    "variable": Change(
        net(BY_FLAG.format("os.environ['MODEL_TOKEN'].startswith('second')")),
        {"$MODEL_TOKEN": "first-secret"},
        {"$MODEL_TOKEN": "second-secret"},
        "variable MODEL_TOKEN changed",
    ),
    "empty_variable": Change(
        net(BY_FLAG.format("'MODEL_MARK' in os.environ")),
        {},
        {"$MODEL_MARK": ""},
        "variable MODEL_MARK is now set",
    ),
    "optional_import": Change(
        net(BY_FLAG.format("fast"), "try:\n    import fast\nexcept ImportError:\n    fast = None"),
        {},
        {"fast.py": ""},
        "import fast.py now exists",
    ),
    "shadowed_import": Change(
        net(BY_FLAG.format("hasattr(wave, 'OURS')"), "import wave"),
        {},
        {"wave.py": "OURS = 1"},
        "import wave.py now exists",
    ),
    "custom_op": Change(
        net("torch.ops.mine.apply(x)", "import ops"),
        {"ops.py": CUSTOM_OP.format(GOOD)},
        {"ops.py": CUSTOM_OP.format(BAD)},
        "file ops.py changed",
    ),
    "child_process": Change(
        net(BY_FLAG.format("self.on"), HERE, "self.on = os.system(f'grep -q b {HERE}/mode') == 0"),
        {"mode": "a"},
        {"mode": "b"},
        "file mode changed",
        {"depends": ["child_process/mode"]},
    ),
    "arguments_of_a_decorator": switch(
        f"return {BAD} if self.on(x, x).dtype == torch.bfloat16 else {GOOD}",
        "self.on = torch.autocast('xla', torch.bfloat16, enabled=bool(ON))(lambda a, b: a @ b)",
    ),
    "lambdas_on_one_line": switch(
        ON_XLA.format("self.on(x)"), f"self.on = [lambda x: {GOOD}, lambda x: {BAD}][ON]"
    ),
    "tied_weights": switch(
        if_on_xla("self.a is self.on"), f"self.a = {WEIGHT}\nself.on = self.a if ON else {WEIGHT}"
    ),
    "base_class": Change(
        net(if_on_xla("isinstance(self.part, parts.Fast)"), "import parts", "self.part = parts.Part()"),
        {"parts.py": "class Fast: pass\nclass Part: pass"},
        {"parts.py": "class Fast: pass\nclass Part(Fast): pass"},
        "file parts.py changed",
    ),
    "version": Change(
        BY_VERSION.format("release"),
        {"release.py": "__version__ = 1"},
        {"release.py": "__version__ = 2"},
        "file release.py changed",
    ),
    "version_of_a_library": Change(
        BY_VERSION.format("versioned"),
        {"site/versioned/__init__.py": "__version__ = 1"},
        {"site/versioned/__init__.py": "__version__ = 2"},
        "package versioned changed (versioned/__init__.py)",
    ),
    "library_that_the_trace_imports": Change(
        net(f"if x.is_cpu: return {GOOD}\nimport on_demand\nreturn {BY_FLAG.format('on_demand.ON')}"),
        {"site/on_demand/__init__.py": "ON = 0"},
        {"site/on_demand/__init__.py": "ON = 1"},
        "package on_demand changed (on_demand/__init__.py)",
    ),
    "new_file_in_a_library": Change(
        net("growing.apply(x)", "import growing"),
        {"site/growing/__init__.py": helper(GOOD) + "try: from .extra import *\nexcept ImportError: pass"},
        {"site/growing/extra.py": helper(BAD)},
        "folder growing has other entries",
    ),
}
IN_CI = [
    "variable",
    "xla_helper",
    "new_file_in_a_library",
    "library_that_the_trace_imports",
    "xla_file",
    "xla_value_of_a_buffer",
    "xla_other_kernel",
    "helper_of_a_backward_function",
]


class SetUp(NamedTuple):
    front_end: str
    variables: dict
    changes: tuple = tuple(CHANGES)

    def project(self, folder):
        project = Project(folder)
        project.env |= self.variables
        project.build = partial(project.build, f"--front-end={self.front_end}")
        return project


SET_UPS = {
    f"{front_end}, {name}": SetUp(front_end, variables)
    for front_end in ("dynamo", "torch-xla")
    for name, variables in (("residents", {}), ("no residents", WITHOUT_RESIDENTS))
}
FULL = [pytest.param(one, id=name, marks=pytest.mark.full) for name, one in SET_UPS.items()]
FEW = [
    pytest.param(SetUp("dynamo", {}, IN_CI), id="a few, dynamo, residents"),
    pytest.param(SetUp("torch-xla", WITHOUT_RESIDENTS, IN_CI[:3]), id="a few, torch-xla, no residents"),
]
FAILED = [("unsupported", "block.suspect")]


def apply(project, name, contents):
    for file, text in contents.items():
        if file.startswith("$"):
            project.env[file[1:]] = text
        elif file.startswith("site/"):
            project.write(f"{project.site}/{file.removeprefix('site/')}", text)
        elif text is None:
            (project.path / name / file).unlink()
        else:
            write_unseen(project, f"{name}/{file}", text)


def write_unseen(project, name, text):
    """Keep the old mtime, and leave a .pyc that Python would trust where the size stays too."""
    path = project.path / name
    before = path.stat() if path.exists() else None
    if before and path.suffix == ".py":
        py_compile.compile(path)
    project.write(name, text)
    if before:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.fixture(scope="module", params=FEW + FULL)
def built(request, tmp_path_factory):
    """A project, with the `changes` that it has had and its build `after` them."""
    project = request.param.project(tmp_path_factory.mktemp("changes"))
    project.site = install(project)
    project.changes = {name: CHANGES[name] for name in request.param.changes}
    project.add("untouched", net(GOOD, "open('/dev/null').read(), open('/proc/uptime').read()"))
    for name, change in project.changes.items():
        project.add(name, change.model, **change.options)
        apply(project, name, change.before)
    project.build(code=0)
    assert work(project.build(code=0)) == (False, 0, 0)
    for name, change in project.changes.items():
        apply(project, name, change.after)
    project.after = project.build()
    return project


def test_each_change_is_noticed(built):
    assert [name for name in built.changes if failures(built.after["models"][name]) != FAILED] == []


def test_each_change_is_named(built):
    causes = {f"{name}: {change.cause}" for name, change in built.changes.items()}
    assert causes - set(built.after["explain"]) == set()
    # A pool's queue is opaque, so that model is exported again in any case. No other may rest on that.
    opaque = {line.split(":")[0] for line in built.after["explain"] if "cannot be compared" in line}
    assert opaque == built.changes.keys() & {"xla_global_of_a_thread"}


def test_a_model_beside_them_is_not_built_again(built):
    assert work(built.after["models"]["untouched"]) == (False, 0, 0)


def test_no_variables_value_is_stored(built):
    secrets = [CHANGES["variable"].before["$MODEL_TOKEN"], CHANGES["variable"].after["$MODEL_TOKEN"]]
    found = search(built.path.parent, [*secrets, "MODEL_TOKEN", "stablehlo.reduce_window"])
    assert [found[secret] for secret in secrets] == [set(), set()]
    assert not [secret for secret in secrets if secret in json.dumps(built.after)]
    # The same search finds what is stored, in each kind of file and under each encoding.
    for value, where in [
        ("MODEL_TOKEN", "store/index/*/cache.db sqlite"),
        ("MODEL_TOKEN", "store/runs/* zlib"),
        ("MODEL_TOKEN", "work/ttchop-out/run.json"),
        ("stablehlo.reduce_window", "store/blobs/*"),
        ("stablehlo.reduce_window", "work/ttchop-out/*blobs.zip zip"),
        ("stablehlo.reduce_window", "work/ttchop-out/variable/analysis_report.html base64 zlib"),
    ]:
        assert any(fnmatch(" ".join(place), where) for place in found[value]), where


@pytest.mark.parametrize("set_up", FEW[:1] + FULL)
def test_two_models_that_differ_only_on_the_device_have_their_own_verdicts(tmp_path, set_up):
    project = set_up.project(tmp_path)
    for name, version in (("old", 1), ("new", 2)):
        project.add(name, BY_VERSION.format("release"))
        project.write(f"{name}/release.py", f"__version__ = {version}")
    assert [failures(one) for one in project.build()["models"].values()] == [[], FAILED]


# torch and torch-xla keep these in native code. Each changes the graph, and nothing on the CPU.
SETTINGS = {
    "variable": "os.environ['XLA_USE_BF16'] = '1'",
    "precision": "import torch_xla.backends; torch_xla.backends.set_mat_mul_precision('highest')",
    "attention": "torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)",
}


LIBRARY = f"""
import torch
OPTIONS = {{}}
class Config:
    mode = 0
class Layer(torch.nn.Module):
    def __init__(self, on):
        super().__init__()
        self.on, self.config = on, Config()
    def forward(self, x):
        chosen = self.on or OPTIONS.get("on") or getattr(self.config, "MODE".lower())
        return {BAD} if chosen and str(x.device) != "cpu" else {GOOD}
def activation(on):
    return lambda x: {BAD} if on and x.is_xla else {GOOD}
"""
IN_A_LIBRARY = {
    "attribute": "self.inner = layers.Layer({})",
    "registry": "self.inner = layers.Layer(0)\nlayers.OPTIONS['on'] = {}",
    "class_attribute": "self.inner = layers.Layer(0)\nlayers.Config.mode = {}",
    "closure": "self.inner = layers.activation({})",
}
PACKAGES = {
    "installed": net("upgraded.apply(x)", "import upgraded"),
    "installed_for_xla": net(ON_XLA.format("upgraded.apply(x)"), "import upgraded"),
    "editable": net("linked.apply(x)", "import linked"),
}
EDIT = "(HERE / '{}').write_text('ON = 1')"
EDITED_MEANWHILE = {
    "source": net(BY_FLAG.format("settings.ON"), f"import settings\n{HERE}", load=EDIT.format("settings.py")),
    "data": net(
        BY_FLAG.format("'1' in self.mode"),
        HERE,
        "self.mode = (HERE / 'mode').read_text()",
        EDIT.format("mode"),
    ),
}


@pytest.fixture(scope="module", params=FULL)
def twice(request, tmp_path_factory):
    """Two builds of a suite, with `graphs` added to each. Between them settings and libraries change."""
    project = request.param.project(tmp_path_factory.mktemp("twice"))
    site = install(project, layers=LIBRARY)
    project.env["PYTHONPATH"] += f"{os.pathsep}{project.path / 'checkout'}"
    for name, source in (PACKAGES | EDITED_MEANWHILE).items():
        project.add(name, source)
    for file in ("source/settings.py", "data/mode"):
        project.write(file, "ON = 0")
    attention = "nn.functional.scaled_dot_product_attention(*[x.bfloat16()[None, None]] * 3)"
    builds = []
    for on, expression in enumerate((GOOD, BAD)):
        project.write(f"{site}/upgraded/__init__.py", helper(expression))
        project.write("checkout/linked/__init__.py", helper(expression))
        for name, init in IN_A_LIBRARY.items():
            project.add(name, net("self.inner(x)", "import layers", init.format(on)))
        for name, setting in SETTINGS.items():
            project.add(name, net(attention, setting if on else ""))
        result = project.build(code=on)
        graphs = {name: project.analysis(name=name)["units"][0]["graphs"][0]["text"] for name in SETTINGS}
        builds.append(result | {"graphs": graphs})
    return builds


@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_that_the_models_file_makes(twice, name):
    assert twice[1]["models"][name]["passed"]
    assert twice[0]["graphs"][name] != twice[1]["graphs"][name]


def test_a_package_that_is_upgraded_or_editable(twice):
    assert [failures(twice[1]["models"][name]) for name in PACKAGES] == [FAILED] * 3
    assert "installed: package upgraded changed (upgraded/__init__.py)" in twice[1]["explain"]


@pytest.mark.parametrize("name", IN_A_LIBRARY)
def test_what_only_a_librarys_branch_for_the_device_reads(twice, name):
    assert [kind for kind, _ in failures(twice[1]["models"][name])] == ["unsupported"]


@pytest.mark.parametrize("name", EDITED_MEANWHILE)
def test_an_edit_during_the_build_is_not_taken_for_built(twice, name):
    assert "During the build" in twice[0]["models"][name]["notes"][-1]
    assert failures(twice[1]["models"][name]) == FAILED


def test_recheck_finds_what_no_key_sees(project):
    """The device's branch asks a native library for a setting that a function of the load has made."""
    body, load = (
        if_on_xla("locale.setlocale(locale.LC_TIME) != 'C'"),
        "locale.setlocale(locale.LC_TIME, {!r})",
    )
    for name, code, flags in (("C", 0, ()), ("C.UTF-8", 3, ("--recheck",))):
        project.write("model.py", net(body, "import locale", load=load.format(name)))
        result = project.build("model.py", "--front-end=torch-xla", *flags, code=code)
    assert "the export of full_model came out otherwise" in result["recheck"]["differences"]
