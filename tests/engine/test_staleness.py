"""Each change here turns a passing model into a failing one without touching the model's own file."""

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


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(("dynamo", {}), id="dynamo, residents"),
        pytest.param(("torch-xla", WITHOUT_RESIDENTS), id="torch-xla, no residents"),
        pytest.param(("dynamo", WITHOUT_RESIDENTS), id="dynamo, no residents", marks=pytest.mark.full),
        pytest.param(("torch-xla", {}), id="torch-xla, residents", marks=pytest.mark.full),
    ],
)
def set_up(request):
    """Gives a project a front end, and residents or none."""

    def apply(project):
        front_end, variables = request.param
        project.env |= variables
        project.build = partial(project.build, f"--front-end={front_end}")
        return project

    return apply


@pytest.fixture(scope="module")
def shared(tmp_path_factory, set_up):
    return set_up(Project(tmp_path_factory.mktemp("shared")))


@pytest.fixture
def project(project, set_up):
    return set_up(project)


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
HOOK = f"def hook(on):\n    return lambda module, given, x: {ON_XLA.format(BY_FLAG.format('on'))}"
POOL = "from concurrent.futures import ThreadPoolExecutor\nPOOL = ThreadPoolExecutor(1)"
REMEMBERS = "from functools import cache\n@cache\ndef mode():\n    return (HERE / 'mode').read_text()"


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
    after: dict  # a file's new text, None to delete it, or "$NAME" for a variable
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
    "constant": Change(
        net(BY_FLAG.format("settings.ON"), "import settings"),
        {"settings.py": "ON = 0"},
        {"settings.py": "ON = 1"},
        "file settings.py changed",
    ),
    "helper": Change(
        net("ops.apply(x)", "import ops"),
        {"ops.py": helper(GOOD)},
        {"ops.py": helper(BAD)},
        "function ops.py::apply changed",
    ),
    "global_of_a_helper": Change(
        net("ops.apply(x)", "import ops"),
        {"ops.py": "ON = [0]\n" + helper(BY_FLAG.format("ON[0]"))},
        {"ops.py": "ON = [1]\n" + helper(BY_FLAG.format("ON[0]"))},
        "file ops.py changed",
    ),
    "xla_helper": Change(
        net(ON_XLA.format("ops.apply(x)"), "import ops"),
        {"ops.py": helper(GOOD)},
        {"ops.py": helper(BAD)},
        "function ops.apply changed",
    ),
    "xla_constant": Change(
        net(ON_XLA.format(BY_FLAG.format("settings.ON")), "import settings"),
        {"settings.py": "ON = 0"},
        {"settings.py": "ON = 1"},
        "global model.settings.ON changed",
    ),
    "xla_attribute": Change(
        net(ON_XLA.format(BY_FLAG.format("self.on")), "import settings", "self.on = settings.ON"),
        {"settings.py": "ON = 0"},
        {"settings.py": "ON = 1"},
        "file settings.py changed",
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
    "xla_variable_that_the_model_sets": Change(
        net(ON_XLA.format(BY_FLAG.format("os.environ['OWN_MODE'] == 'b'")), "import settings"),
        {"settings.py": "import os\nos.environ['OWN_MODE'] = 'a'"},
        {"settings.py": "import os\nos.environ['OWN_MODE'] = 'b'"},
        "variable OWN_MODE changed",
    ),
    "xla_class_constant": Change(
        net(ON_XLA.format(BY_FLAG.format("self.config.on")), "import settings", "self.config = settings.C()"),
        {"settings.py": "class C:\n    on = 0"},
        {"settings.py": "class C:\n    on = 1"},
        "attribute C.on changed",
    ),
    "xla_class_constant_of_a_global": Change(
        net(ON_XLA.format(BY_FLAG.format("CONFIGS[0].on")), "from settings import CONFIGS"),
        {"settings.py": "class C:\n    on = 0\nCONFIGS = [C]"},
        {"settings.py": "class C:\n    on = 1\nCONFIGS = [C]"},
        "attribute C.on changed",
    ),
    "xla_getattr": Change(
        net(ON_XLA.format(BY_FLAG.format("getattr(settings, 'on'.upper())")), "import settings"),
        {"settings.py": "ON = 0"},
        {"settings.py": "ON = 1"},
        "global model.settings.ON changed",
    ),
    "xla_default": Change(
        net(ON_XLA.format(BY_FLAG.format("on")), "import settings").replace(
            "(self, x):", "(self, x, on=settings.ON):", 1
        ),
        {"settings.py": "ON = 0"},
        {"settings.py": "ON = 1"},
        "file settings.py changed",
    ),
    "xla_hook": Change(
        net("x", f"import settings\n{HOOK}", "self.register_forward_hook(hook(settings.ON))"),
        {"settings.py": "ON = 0"},
        {"settings.py": "ON = 1"},
        "file settings.py changed",
    ),
    "xla_remembered_result": Change(
        net(ON_XLA.format(BY_FLAG.format("mode() == 'b'")), f"{HERE}\n{REMEMBERS}", "mode()"),
        {"mode": "a"},
        {"mode": "b"},
        "global model.mode changed",
    ),
    "xla_alias_of_the_device": switch(
        f"where = x.device\nreturn {GOOD} if where == CPU or not self.on else {BAD}", "self.on = ON"
    ),
    "xla_table_by_device": switch(
        BY_FLAG.format("self.on[0].get(x.device, self.on[1])"), "self.on = {CPU: 0}, ON"
    ),
    "xla_deep_attribute": switch(
        f"on = self.on\nwhile isinstance(on, list): on = on[0]\nreturn {if_on_xla('on')}",
        "self.on = ON\nfor _ in range(50): self.on = [self.on]",
    ),
    "xla_native_object": switch(if_on_xla("next(self.on)"), "self.on = __import__('itertools').repeat(ON)"),
    "xla_thread_local": switch(
        if_on_xla("self.on.value"), "self.on = __import__('threading').local()\nself.on.value = ON"
    ),
    "xla_context_variable": switch(
        if_on_xla("self.on.get()"), "self.on = __import__('contextvars').ContextVar('on')\nself.on.set(ON)"
    ),
    "xla_event": switch(
        if_on_xla("self.on.is_set()"), "self.on = __import__('threading').Event()\nif ON: self.on.set()"
    ),
    "xla_log_level": switch(
        if_on_xla("self.on.isEnabledFor(10)"),
        "self.on = __import__('logging').getLogger('mine.part')\nif ON: self.on.parent.setLevel(10)",
    ),
    "xla_stream": switch(if_on_xla("self.on.read() == '1'"), "self.on = __import__('io').StringIO(str(ON))"),
    "xla_global_of_a_thread": Change(
        net(if_on_xla("POOL.submit(settings.read).result()"), f"import settings\n{POOL}"),
        {"settings.py": "ON = 0\ndef read(): return ON"},
        {"settings.py": "ON = 1\ndef read(): return ON"},
        "global settings.ON changed",
    ),
    "xla_file_of_a_thread": Change(
        net(if_on_xla("POOL.submit((HERE / 'on').read_text).result()"), f"{HERE}\n{POOL}"),
        {"on": ""},
        {"on": "1"},
        "file on changed",
    ),
    "xla_native_setting": switch(
        if_on_xla("torch.backends.cudnn.benchmark"),
        "torch.backends.cudnn.benchmark = bool(ON)",
        "torch's setting cudnn_benchmark changed",
    ),
    "xla_random_generator": Change(
        net(if_on_xla("torch.rand(()) > 0.6"), "from settings import ON").replace(
            "return self.block(", "torch.default_generator.manual_seed(ON)\n        return self.block("
        ),
        {"settings.py": "ON = 0"},
        {"settings.py": "ON = 1"},
        "the random generator of torch changed",
        {"all_modules": True},
    ),
    "xla_attribute_that_the_pass_resets": switch(
        f"on, self.on = self.on, 0\nreturn {if_on_xla('on')}", "self.on = ON"
    ),
    "xla_attribute_of_a_weight": switch(if_on_xla("self.on.mark"), f"self.on = {WEIGHT}\nself.on.mark = ON"),
    "xla_requires_grad": switch(
        if_on_xla("WEIGHTS[0].requires_grad"),
        f"self.on = {WEIGHT}.requires_grad_(bool(ON))\nWEIGHTS.append(self.on)",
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
    "xla_autocast": switch(
        if_on_xla("torch.is_autocast_enabled('xla')"),
        "torch.set_autocast_enabled('xla', bool(ON))",
        "the setting for autocast on XLA changed",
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
    "xla_tensor_method": Change(
        net(ON_XLA.format("x.neg()"), "import patches"),
        {"patches.py": ""},
        {"patches.py": f"import torch\ntorch.Tensor.neg = lambda x: {BAD}"},
        "attribute Tensor.neg changed",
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
    "xla_monkeypatch": Change(
        net(ON_XLA.format("torch.nn.functional.softsign(x)"), "import patches"),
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
}


def apply(project, name, contents):
    for file, text in contents.items():
        if file.startswith("$"):
            project.env[file[1:]] = text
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


@pytest.fixture(scope="module")
def after(shared):
    shared.add("untouched", net(GOOD, "open('/dev/null').read(), open('/proc/uptime').read()"))
    for name, change in CHANGES.items():
        shared.add(name, change.model, **change.options)
        apply(shared, name, change.before)
    shared.build(code=0)
    assert work(shared.build(code=0)) == (False, 0, 0)
    for name, change in CHANGES.items():
        apply(shared, name, change.after)
    return shared.build()


@pytest.mark.parametrize("name", CHANGES)
def test_the_change_is_noticed_and_named(after, name):
    assert failures(after["models"][name]) == [("unsupported", "block.suspect")]
    assert f"{name}: {CHANGES[name].cause}" in after["explain"]


def test_a_model_beside_them_is_not_built_again(after):
    assert work(after["models"]["untouched"]) == (False, 0, 0)


def test_no_variables_value_is_stored(shared, after):
    secrets = [CHANGES["variable"].before["$MODEL_TOKEN"], CHANGES["variable"].after["$MODEL_TOKEN"]]
    found = search(shared.path.parent, [*secrets, "MODEL_TOKEN", "stablehlo.reduce_window"])
    assert [found[secret] for secret in secrets] == [set(), set()]
    assert not [secret for secret in secrets if secret in json.dumps(after)]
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


@pytest.fixture(scope="module")
def twice(tmp_path_factory, set_up):
    """Two builds of a suite, with `graphs` added to each. Between them settings and libraries change."""
    project = set_up(Project(tmp_path_factory.mktemp("twice")))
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
    assert [failures(twice[1]["models"][name]) for name in PACKAGES] == [
        [("unsupported", "block.suspect")]
    ] * 3
    assert "installed: package upgraded changed (upgraded/__init__.py)" in twice[1]["explain"]


@pytest.mark.parametrize("name", IN_A_LIBRARY)
def test_what_only_a_librarys_branch_for_the_device_reads(twice, name):
    assert [kind for kind, _ in failures(twice[1]["models"][name])] == ["unsupported"]


@pytest.mark.parametrize("name", EDITED_MEANWHILE)
def test_an_edit_during_the_build_is_not_taken_for_built(twice, name):
    assert "During the build" in twice[0]["models"][name]["notes"][-1]
    assert failures(twice[1]["models"][name]) == [("unsupported", "block.suspect")]


def test_a_native_librarys_state_is_not_seen_from_the_devices_branch(project):
    top = "import locale\nlocale.setlocale(locale.LC_TIME, {!r})"
    for name in ("C", "C.UTF-8"):
        project.write("model.py", net(if_on_xla("locale.setlocale(locale.LC_TIME) != 'C'"), top.format(name)))
        result = project.build("model.py", code=0)
    assert work(result) == (True, 0, 0)
    assert project.build("model.py", "--recheck", code=3)["recheck"]["differences"]
