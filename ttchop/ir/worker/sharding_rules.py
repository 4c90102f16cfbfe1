"""Says how each op may be split over chips, for the ops whose rule only Tenstorrent's Shardy has.

A rule has a word for each operand, then "->", then a word for each result. A word has a sign for each
dimension:

    a to z    split alike wherever the letter stands
    A to Z    whole in the op, though its sharding passes on to the other tensors that have the letter
    +         split alike in the operands, and the chips' results are summed
    .         whole in the op
    ?         left as it is

The word "-" leaves a whole tensor as it is, and may be left out at the end. A scalar has no word.

The rules are those of tt-mlir at commit 19c86fca45. It takes the composites that are not listed here apart,
such as gelu, layer_norm and group_norm, and so needs no rule for them.
"""

import re
from collections.abc import Callable
from string import ascii_lowercase, ascii_uppercase
from typing import NamedTuple


class Call(NamedTuple):
    """What a rule may depend on."""

    shapes: list[tuple[int, ...]]  # of the operands
    results: list[tuple[int, ...]]
    text: str  # its attributes

    @property
    def letters(self) -> str:
        """A letter for each dimension of the first operand."""
        return ascii_lowercase[: len(self.shapes[0])]

    def numbers(self, attribute: str) -> list[int]:
        found = re.search(rf"\b{attribute} = (\[[^\]]*\]|-?\d+)", self.text)
        return list(map(int, re.findall(r"-?\d+", found[1]))) if found else []

    def flag(self, attribute: str) -> bool:
        return f'{attribute} = "true"' in self.text.lower()

    def marked(self, word: str, attribute: str, sign: str) -> str:
        """Returns a word with this sign at the dimensions that an attribute names."""
        named = {dimension % len(word) for dimension in self.numbers(attribute) if word}
        return "".join(sign if place in named else old for place, old in enumerate(word))


def _rms_norm(call: Call) -> str:
    count = re.search(r"normalized_shape = dense<[^>]*> : tensor<(\d+)x", call.text)
    normalized = ascii_uppercase[: int(count[1]) if count else 1]
    word = call.letters[: -len(normalized)] + normalized
    return f"{word} {normalized} {normalized} -> {word}"


def _attention(call: Call) -> str:
    query, *others = call.shapes
    batch = call.letters[:-2]  # with the heads

    def word(shape: tuple[int, ...], last: str) -> str:
        """Returns the word of a tensor whose dimensions of size 1 serve every batch or head."""
        pairs = zip(reversed(shape[:-2]), reversed(batch), strict=False)
        return "".join(letter if size > 1 else "." for size, letter in pairs)[::-1] + last[-len(shape) :]

    keys = "S" if others[0][-2] == query[-2] else "T"
    words = map(word, filter(None, others), (f"{keys}D", f"{keys}D", ".."))
    return f"{batch}SD {' '.join(words)} -> {batch}SD"


def _choice(call: Call) -> str:
    """Returns the rule of topk or argmax. Of a matrix's rows the compiler merges each chip's best."""
    merges = len(call.shapes[0]) == 2 and call.numbers("dim") in ([1], [-1])
    result = call.marked(call.letters, "dim", "." if len(call.results[0]) == len(call.letters) else "")
    return f"{call.marked(call.letters, 'dim', '?' if merges else '.')} ->{f' {result}' * len(call.results)}"


def _torch_gather(call: Call) -> str:
    return f"{call.marked(call.letters, 'dim', '.')} {call.letters} -> {call.letters}"


def _gather(call: Call) -> str:
    """Returns the rule of a look-up, whose table is gathered. Plain Shardy sums each chip's look-ups."""
    return f"{call.marked('?' * len(call.letters), 'collapsed_slice_dims', '.')} ->"


def _scatter(call: Call) -> str:
    word = call.marked("?" * len(call.letters), "scatter_dims_to_operand_dims", ".")
    count = len(call.results)
    return f"{f'{word} ' * count}{'.' * len(call.shapes[count])} ->{f' {word}' * count}"


def _batch_norm_training(call: Call) -> str:
    word = call.marked(call.letters.upper(), "feature_index", "f")
    return f"{word} f f -> {word} f f"


def _paged_decode(call: Call) -> str:
    return f"?uh? ?h?? ?h?? u? {_mask_and_positions(call)} -> ?uh?"


def _latent_prefill(call: Call) -> str:
    heads = "h" if call.shapes[1][1] > 1 else "?"
    value = f"b{heads}SV" * call.flag("has_value")
    mask = f"{'b' if call.shapes[-1][0] > 1 else '?'}?S." * call.flag("has_attention_mask")
    return f"bhSD b{heads}SD {value} {mask} -> bhSV"


def _latent_decode(call: Call) -> str:
    return f"?uh? ???? {'????' * call.flag('has_value')} u? {_mask_and_positions(call)} -> ?uh?"


def _mask_and_positions(call: Call) -> str:
    return f"{'-' * call.flag('has_attention_mask')} {'u' * call.flag('has_cur_pos_tensor')}"


def _sparse_matmul(call: Call) -> str:
    sparsity = "." * (len(call.shapes[2]) - 1) + "e"
    return (
        f"?e?+ ?e+n {sparsity} -> ?e?n"
        if call.flag("is_input_a_sparse")
        else f"???+ ?e+n {sparsity} -> ???e?n"
    )


RULES: dict[str, str | Callable[[Call], str]] = {
    "stablehlo.batch_norm_inference": lambda call: f"{call.letters} -> {call.letters}",
    "stablehlo.batch_norm_training": _batch_norm_training,
    "stablehlo.gather": _gather,
    "stablehlo.scatter": _scatter,
    "tenstorrent.argmax": _choice,
    "tenstorrent.gather": _torch_gather,
    "tenstorrent.gather_dim": _torch_gather,
    "tenstorrent.rms_norm": _rms_norm,
    "tenstorrent.scaled_dot_product_attention": _attention,
    "tenstorrent.topk": _choice,
    "tenstorrent.topk_indices": _choice,
    "tenstorrent.topk_values": _choice,
    "tt.all_to_all_combine": "?... .... .... -> ....",
    "tt.all_to_all_dispatch": ".... .... .... -> .... ....",
    "tt.chunked_scaled_dot_product_attention": "uh?? ?h?? ?h?? u? -> uh??",
    "tt.flash_mla_prefill": _latent_prefill,
    "tt.moe_expert_token_remap": ".... .... .... -> ...e ...e",
    "tt.paged_fill_cache": "?h?? uh?? u? u -> ?h??",
    "tt.paged_flash_mla_decode": _latent_decode,
    "tt.paged_scaled_dot_product_attention_decode": _paged_decode,
    "tt.paged_update_cache": "?h?? ?uh? u u? -> ?h??",
    "tt.sampling": "bC bC b b b -> b",
    "tt.scaled_dot_product_attention": _attention,
    "tt.sparse_matmul": _sparse_matmul,
}
# libtt has the rule of these, and jaxlib lacks it.
KNOWN = ("stablehlo.batch_norm_training",)
# Plain Shardy has a rule for these, which is Tenstorrent's too unless their first operand must be gathered.
AMENDED = ("stablehlo.gather", "stablehlo.scatter")


def words_of(name: str, call: Call) -> list[str] | None:
    """Returns a word for each operand and then for each result, or None if no rule fits the call."""
    rule = RULES.get(name)
    try:
        sides = (rule(call) if callable(rule) else rule or "").split("->")
    except IndexError:  # too few operands or dimensions
        return None
    words = []
    for side, shapes in zip(sides, (call.shapes, call.results), strict=False):
        given = iter(side.split())
        for shape in shapes:
            word = next(given, "-") if shape else ""
            words.append("?" * len(shape) if word == "-" else word)
    fits = list(map(len, words)) == list(map(len, call.shapes + call.results))
    return words if rule and fits else None
