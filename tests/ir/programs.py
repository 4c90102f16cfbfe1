"""Random StableHLO programs that hold what a splitter can get wrong."""

import random
import re
from dataclasses import dataclass

T, S = "tensor<2x2xi32>", "tensor<i32>"
# Each takes the tensors {a} and {b}, and gives the tensor {r}. Other names with {r} in them are its own.
# `# OP` ends the line of an op that is to be tested.
SHAPES = {
    "add": ["{r} = stablehlo.add {a}, {b} : T # add"],
    "same operand twice": ["{r} = stablehlo.multiply {a}, {a} : T # multiply"],
    "default spelled out": [
        "{r} = stablehlo.dot_general {a}, {b}, contracting_dims = [1] x [0], precision = [DEFAULT, DEFAULT]"
        " : (T, T) -> T # dot_general"
    ],
    "constant chain": [
        "{r}c = stablehlo.constant dense<{n}> : tensor<i8>",
        "{r}v = stablehlo.convert {r}c : (tensor<i8>) -> S",
        "{r}b = stablehlo.broadcast_in_dim {r}v, dims = [] : (S) -> T",
        "{r} = stablehlo.subtract {a}, {r}b : T # subtract",
    ],
    "iota": [
        "{r}i = stablehlo.iota dim = 0 : tensor<4xi32>",
        "{r}s = stablehlo.reshape {r}i : (tensor<4xi32>) -> T",
        "{r} = stablehlo.maximum {r}s, {b} : T # maximum",
    ],
    "shared constant": ["{r} = stablehlo.xor {a}, {shared} : T # xor"],
    "region that captures a constant": [
        "{r}c = stablehlo.constant dense<{n}> : S",
        '{r} = "stablehlo.map"({a}) <{{dimensions = array<i64: 0, 1>}}> ({{ ^bb0({r}x: S): # map',
        "  {r}y = stablehlo.add {r}x, {r}c : S",
        "  stablehlo.return {r}y : S }}) : (T) -> T",
    ],
    "captures two regions deep": [
        "{r}p = stablehlo.constant dense<true> : tensor<i1>",
        '{r} = "stablehlo.if"({r}p) ({{ # if',
        '  {r}i = "stablehlo.if"({r}p) ({{',
        "    {r}m = func.call @helper({a}, {b}) : (T, T) -> T",
        "    stablehlo.return {r}m : T }}, {{ stablehlo.return {b} : T }}) : (tensor<i1>) -> T",
        "  stablehlo.return {r}i : T }}, {{ stablehlo.return {a} : T }}) : (tensor<i1>) -> T",
    ],
    "call": ["{r} = func.call @outer({a}, {b}) : (T, T) -> T"],
    "composite": [
        '{r} = stablehlo.composite "test.outer" {a}, {b} {{decomposition = @outer}} : (T, T) -> T # composite'
    ],
    "tuple": [
        "{r}t = stablehlo.tuple {a}, {b} : tuple<T, T>",
        "{r}n = stablehlo.tuple {r}t : tuple<tuple<T, T>>",
        "{r}i = stablehlo.get_tuple_element {r}n[0] : (tuple<tuple<T, T>>) -> tuple<T, T>",
        "{r} = stablehlo.get_tuple_element {r}i[1] : (tuple<T, T>) -> T",
    ],
    "op that takes and gives a tuple": [
        "{r}t = stablehlo.tuple {a}, {shared} : tuple<T, T>",
        '{r}c = stablehlo.composite "test.swap" {r}t {{decomposition = @swap}}'
        " : (tuple<T, T>) -> tuple<T, T> # composite",
        "{r} = stablehlo.get_tuple_element {r}c[1] : (tuple<T, T>) -> T",
    ],
    "unused result": [
        '{r}u, {r} = "stablehlo.sort"({a}, {b}) <{{dimension = 1 : i64, is_stable = true}}> ({{ # sort',
        "  ^bb0({r}w: S, {r}x: S, {r}y: S, {r}z: S):",
        "  {r}l = stablehlo.compare LT, {r}w, {r}x : (S, S) -> tensor<i1>",
        "  stablehlo.return {r}l : tensor<i1> }}) : (T, T) -> (T, T)",
    ],
}
HELPERS = """\
func.func private @helper(%p: T, %q: T) -> T {
  %0 = stablehlo.minimum %p, %q : T # minimum
  return %0 : T
}
func.func private @outer(%p: T, %q: T) -> T {
  %0 = func.call @helper(%q, %p) : (T, T) -> T
  %1 = stablehlo.negate %0 : T # negate
  return %1 : T
}
func.func private @swap(%p: tuple<T, T>) -> tuple<T, T> {
  %0 = stablehlo.get_tuple_element %p[0] : (tuple<T, T>) -> T
  %1 = stablehlo.get_tuple_element %p[1] : (tuple<T, T>) -> T
  %2 = stablehlo.tuple %1, %0 : tuple<T, T>
  return %2 : tuple<T, T>
}"""
ARGUMENTS = 3


@dataclass(frozen=True)
class Step:
    shape: str
    a: int  # the arguments come first, then each step's result
    b: int
    n: int


@dataclass(frozen=True)
class Text:
    text: str
    tested: list[tuple[str, int]]  # each occurrence of a tested op, with its line


def random_steps(seed):
    """Some steps, and which values are returned. Every shape turns up within a few seeds."""
    choose = random.Random(seed)
    shapes = [list(SHAPES)[seed % len(SHAPES)], *choose.choices(list(SHAPES), k=5), "add"]
    steps = [
        Step(shape, choose.randrange(known), choose.randrange(known), choose.randrange(3))
        for known, shape in enumerate(shapes, ARGUMENTS)
    ]
    last = ARGUMENTS + len(steps) - 1
    return steps, [last, choose.randrange(last)]


def write(steps, returned, style=None):
    """`style` is a seed for the names, the locations and the order of steps that do not need each other."""
    choose = random.Random(style)
    stem = "v" if style is None else choose.choice(["x", "arg", "tmp_"])
    numbers = list(range(ARGUMENTS + len(steps)))
    if style is not None:
        choose.shuffle(numbers)
    names = [f"%{stem}{number}_" for number in numbers]
    lines = [
        f"func.func @main({', '.join(f'{name}: T' for name in names[:ARGUMENTS])}) -> (T, T) {{",
        "%shared = stablehlo.constant dense<[[1, 2], [3, 4]]> : T",
    ]
    waiting = dict(enumerate(steps, ARGUMENTS))
    while waiting:
        ready = [index for index, step in waiting.items() if not {step.a, step.b} & waiting.keys()]
        index = ready[0] if style is None else choose.choice(ready)
        step = waiting.pop(index)
        for line in SHAPES[step.shape]:
            line = line.format(r=names[index], a=names[step.a], b=names[step.b], n=step.n, shared="%shared")
            code, mark, op = line.partition(" # ")
            if style is not None and code.count("({") == 0 and code.count("^") == 0:
                code += f' loc("line ({choose.random()}"("model.py":{choose.randrange(99)}:0))'
            lines.append(code + mark + op)
    lines += [f"return {', '.join(names[index] for index in returned)} : T, T", "}", *HELPERS.splitlines()]
    calls = sum(step.shape == "call" for step in steps)
    tested = []
    for number, line in enumerate(lines, 1):
        if op := line.partition(" # ")[2]:
            tested += [(f"stablehlo.{op}", number)] * (calls if op in ("minimum", "negate") else 1)
    text = re.sub(r" # \w+$", "", "\n".join(lines), flags=re.M)
    text = re.sub(r"\b[TS]\b", lambda found: {"T": T, "S": S}[found[0]], text)
    if style is not None:
        text = text.replace("@helper", '@"a helper"').replace("= @outer", "= @f0").replace("@outer(", "@f0(")
    return Text(text, sorted(tested))
