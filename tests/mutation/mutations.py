"""Random changes to a model's syntax tree and config. Many give no working model, and are then dropped.

An edit that the pass on the CPU sees is caught by the module key. So `hide` and `ask` give the model branches
that only a trace takes, which depend on its globals, classes, decorators and objects. The other mutations
then change those like anything else.
"""

import ast
import copy
import itertools

from tests.mutation.subjects import Version

_ALIKE = [
    ("relu", "silu", "gelu", "tanh", "sigmoid"),
    ("ReLU", "SiLU", "GELU", "Tanh", "Identity"),
    ("LayerNorm", "RMSNorm"),
    ("BatchNorm2d", "InstanceNorm2d"),
    ("softmax", "log_softmax", "cumsum"),
    ("mean", "sum", "amax"),
    ("rsqrt", "sqrt", "exp"),
    ("float32", "bfloat16"),
]
_OPERATORS = [(ast.Add, ast.Sub, ast.Mult), (ast.Eq, ast.NotEq), (ast.Is, ast.IsNot), (ast.Lt, ast.GtE)]
# Places for a number: a statement at the top level, one in the class, one in its constructor, and its reader.
_HOMES = [
    ("NAME = 1.5", "", "", "NAME"),
    ("NAME = {'a': [1.5]}", "", "", "NAME['a'][0]"),
    ("def NAME():\n    return 1.5", "", "", "NAME()"),
    ("def NAME(scale=1.5):\n    return scale", "", "", "NAME()"),
    ("NAME = (lambda scale: lambda: scale)(1.5)", "", "", "NAME()"),
    ("NAME = functools.partial(max, 1.5, 0.5)", "", "", "NAME()"),
    ("class NAME:\n    __scale__ = 1.5", "", "", "NAME.__scale__"),
    ("class NAME:\n    def __call__(self):\n        return 1.5", "", "self.NAME = NAME()", "self.NAME()"),
    ("NAME = []", "", "NAME.append(1.5)", "NAME[-1]"),
    ("NAME = [0.5, 1.5, 2.5]", "", "self.NAME = NAME[0]; NAME.append(NAME.pop(0))", "self.NAME"),
    ("", "NAME = 1.5", "", "self.NAME"),
    ("", "@property\ndef NAME(self):\n    return 1.5", "", "self.NAME"),
    ("", "@staticmethod\ndef NAME():\n    return 1.5", "", "self.NAME()"),
    ("", "", "self.NAME = 1.5", "self.NAME"),
    ("", "", "type(self).NAME = 1.5", "self.NAME"),
    ("", "", "self.NAME = [lambda: 1.5, lambda: 2.5][True]", "self.NAME()"),
    ("", "", "nn.functional.NAME = 1.5", "nn.functional.NAME"),
    ("", "", "", "CONFIG.get('NAME', 1.5)"),
    ("", "", "self.NAME = CONFIG.get('NAME', 1.5)", "self.NAME"),
]
_QUESTIONS = [
    "len(type(self).__mro__)",
    "len(type(self).__name__)",
    "len(self._modules)",
    "len(self._forward_hooks)",
    "self.training",
    "hasattr(self, 'mark')",
    "torch.is_grad_enabled()",
]
_WRAPPER = """
def NAME(scale):
    def decorate(function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            result = function(*args, **kwargs)
            return result * scale if torch.compiler.is_compiling() and torch.is_tensor(result) else result
        return wrapper
    return decorate
"""
_DECORATORS = [
    ("", "torch.no_grad()"),
    ("", "torch.autocast('xla', dtype=torch.bfloat16, enabled=True)"),
    ("", "torch.compiler.disable"),
    (_WRAPPER, "NAME(1.5)"),
]
_SETUPS = [
    "self.mark = True",
    "self.register_forward_hook(lambda module, given, x: x * 1.5 if torch.compiler.is_compiling() else x)",
    "self.register_forward_pre_hook(lambda module, given: None)",
    "self.requires_grad_(False)",
]


class Mutant:
    """One mutation of a version. Each kind raises IndexError if the model has no place for it."""

    def __init__(self, version, chance):
        self._tree, self._config = ast.parse(version.source), dict(version.config)
        self._chance, self._pick = chance, chance.choice
        self._name = next(name for n in itertools.count() if (name := f"added{n}") not in version.source)

    def version(self):
        return Version(ast.unparse(self._tree), self._config)

    def constant(self):
        node = self._node(lambda one: isinstance(one, ast.Constant) and isinstance(one.value, int | float))
        node.value = self._other(node.value)

    def added_constant(self):
        """Changes a constant that another mutation brought in, as those are the hardest to notice."""
        owners = [one for one in self._nodes(ast.stmt) if "added" in ast.unparse(one).partition("\n")[0]]
        constants = [one for one in ast.walk(self._pick(owners)) if isinstance(one, ast.Constant)]
        node = self._pick([one for one in constants if isinstance(one.value, bool | float)])
        node.value = self._other(node.value)

    def operator(self):
        node = self._pick(self._nodes(ast.BinOp | ast.AugAssign | ast.Compare))
        old = node.ops[0] if isinstance(node, ast.Compare) else node.op
        new = self._pick([one for group in _OPERATORS if type(old) in group for one in group])()
        node.ops, node.op = [new, *getattr(node, "ops", [])[1:]], new

    def name(self):
        node = self._node(lambda one: any(getattr(one, "attr", "") in group for group in _ALIKE))
        node.attr = self._other(node.attr)

    def statement(self):
        """Deletes, repeats or moves a statement."""
        body = self._pick(self._nodes(ast.FunctionDef | ast.ClassDef | ast.For | ast.If)).body
        node = body.pop(self._chance.randrange(len(body)))
        for _ in range(self._pick([0, 1, 2])):
            body.insert(self._chance.randint(0, len(body)), copy.deepcopy(node))

    def config(self):
        key = self._pick(sorted(self._config))
        self._config[key] = self._other(self._config[key])

    def hide(self):
        """Scales a value, in a trace alone, by a number that is kept somewhere else."""
        kind, (top, member, setup, reader) = self._layer(), self._pick(_HOMES)
        if "CONFIG" in setup + reader:
            self._config[self._name] = 1.5
        self._scale(kind, reader)
        kind.body += self._parse(member)
        self._set_up(kind, setup)
        self._define(top)

    def ask(self):
        """Scales a value, in a trace alone, by a fact about the module."""
        self._scale(self._layer(), f"(2.0 + {self._pick(_QUESTIONS)})")

    def setup(self):
        self._set_up(self._layer(), self._pick(_SETUPS))

    def decorator(self):
        """Removes a function's decorator, or adds one."""
        node = self._node(lambda one: isinstance(one, ast.FunctionDef) and not one.name.startswith("__"))
        if node.decorator_list and self._pick([True, False]):
            node.decorator_list.pop()
        else:
            top, decorator = self._pick(_DECORATORS)
            node.decorator_list.append(self._parse(decorator)[0].value)
            self._define(top)

    def base(self):
        """Gives a class another base, which may have a member that the model asks for."""
        self._layer().bases.insert(0, ast.Name(self._name))
        self._define(f"class NAME:\n    {self._pick(['pass', 'mark = True'])}")

    def subclass(self):
        """Puts a subclass in a class's place, under the same name."""
        kind = self._layer()
        override = "def forward(self, *args, **kwargs):\n        return super().forward(*args, **kwargs)"
        new = self._parse(f"class {kind.name}({kind.name}):\n    {self._pick(['mark = True', override])}")
        self._tree.body.insert(self._tree.body.index(kind) + 1, *new)

    def one_instance(self):
        """Changes one module of the finished model, and not the others of its class."""
        change = self._pick([*_SETUPS, "self.train()", "self.added0 = 3.5", "self.added1 = 3.5"])
        body = self._node(lambda one: getattr(one, "name", "") == "load_model").body
        own = "[one for one in model.modules() if type(one).__module__ == __name__] or [*model.modules()]"
        lines = f"model = {ast.unparse(body.pop().value)}\nown = {own}\n"
        lines += f"self = own[{self._chance.randrange(100)} % len(own)]\n{change}\nreturn model"
        body += self._parse(lines)

    def _other(self, value):
        if isinstance(value, bool):
            return not value
        if isinstance(value, str):
            return self._pick([one for group in _ALIKE if value in group for one in group])
        return value + 0.25 if isinstance(value, float) else self._pick([value + 1, value - 1, value * 2])

    def _nodes(self, kind, within=None):
        return [one for one in ast.walk(within or self._tree) if isinstance(one, kind)]

    def _node(self, wanted):
        return self._pick(list(filter(wanted, ast.walk(self._tree))))

    def _layer(self):
        return self._pick([one for one in self._tree.body if _methods(one, "forward")])

    def _parse(self, text):
        return ast.parse(text.replace("NAME", self._name)).body

    def _define(self, text):
        first = next(one for one in self._tree.body if isinstance(one, ast.ClassDef | ast.FunctionDef))
        place = self._tree.body.index(first)
        self._tree.body[place:place] = self._parse(text)

    def _set_up(self, kind, text):
        if text:
            _methods(kind, "__init__")[0].body += self._parse(text)

    def _scale(self, kind, factor):
        node = self._pick(self._nodes(ast.Assign | ast.Return, _methods(kind, "forward")[0]))
        scale = f"(lambda x: x * {factor} if torch.compiler.is_compiling() and torch.is_tensor(x) else x)"
        node.value = ast.Call(self._parse(scale)[0].value, [node.value or ast.Constant(None)], [])


def _methods(node, name):
    members = node.body if isinstance(node, ast.ClassDef) else ()
    return [one for one in members if isinstance(one, ast.FunctionDef) and one.name == name]


WEIGHTS = {
    Mutant.constant: 3,
    Mutant.added_constant: 6,
    Mutant.operator: 1,
    Mutant.name: 1,
    Mutant.statement: 2,
    Mutant.config: 2,
    Mutant.hide: 3,
    Mutant.ask: 1,
    Mutant.setup: 1,
    Mutant.decorator: 1,
    Mutant.base: 1,
    Mutant.subclass: 1,
    Mutant.one_instance: 1,
}
