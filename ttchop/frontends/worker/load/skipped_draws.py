"""Leaves out the random initialisation of a model's weights, and the arithmetic on them, until one is read.

The model stays on the CPU. A weight whose draw is skipped is unfilled (tensors/unfilled.py), and so is all
that is computed from it. Each kind of call is made once by the real kernel, on zeros, so its errors and the
types of its results are the real ones. Any other call is made as it is, and if it reads an unfilled tensor,
the model is loaded again with nothing skipped. So skipping changes nothing but the time.
"""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from ttchop.frontends.worker.blame import call_for_model
from ttchop.frontends.worker.code.source import frames_from
from ttchop.frontends.worker.load.large_tensors import Keywords
from ttchop.frontends.worker.load.rehearsal import Rehearsal, reaches_outward
from ttchop.frontends.worker.load.user_file import name_of
from ttchop.frontends.worker.patches import Torch
from ttchop.frontends.worker.tensors.modes import OpMode
from ttchop.frontends.worker.tensors.plain_calls import ResultTypes, is_dense, is_plain, tensors_of
from ttchop.frontends.worker.tensors.unfilled import Unfilled, zeros_like

_aten = torch.ops.aten
_FEW_DRAWS = 1 << 21  # these take 10 ms, so a model with no more is made as it is
_FILLS = (_aten.normal_.default, _aten.uniform_.default)
_FACTORIES = (_aten.randn.default, _aten.rand.default)
# Besides the pointwise ones, these ops raise the same errors and give the same types whatever their floats.
_BLIND_TO_VALUES = re.compile(
    r"(add|b|badd?b)?mm|(add)?mv|dot|convolution|native_(layer|group|batch)_norm|_weight_norm_interface"
    r"|_(safe_|log_)?softmax|_scaled_dot_product_flash_attention_for_cpu|mkldnn_rnn_layer"
    r"|gelu|glu|(elu|hardtanh|hardswish|hardsigmoid|leaky_relu|mish)_?|softplus|_prelu_kernel"
    r"|sum|mean|var|var_mean|std|a?max|a?min|argmax|cumsum|linalg_vector_norm"
    r"|cat|stack|embedding|index|index_select|gather|roll|flip|repeat|tril|triu|pixel_shuffle|im2col"
    r"|constant_pad_nd|(reflection|replication)_pad\dd|upsample_\w+\dd"
    r"|(_adaptive_)?avg_pool\dd|max_pool\dd_with_indices"
    r"|_to_copy|clone|copy_|fill_|zero_|masked_fill_|index_copy_|index_put_"
)
# The Mersenne Twister's words in a generator's state. No seed leads to all zeros, so that marks a generator
# which has missed draws, and the mark goes wherever the model copies the state.
_WORDS = slice(24, 24 + 624 * 8)


class SkippedDraws(OpMode):
    """Skips the draws that are made within `skipping`, and the calls on what they would have filled.

    The load and the first pass run within `watching`, and a replay under the mode. It must be their first.
    """

    def __init__(self) -> None:
        super().__init__()
        self.unfilled: Unfilled | None = None  # None until a draw is skipped
        self._result_types = ResultTypes()
        self._allowance = _FEW_DRAWS  # how many more numbers are really drawn
        self._watching = self._skipping = False
        self._marked_states: set[bytes] = set()
        sys.addaudithook(self._on_audit)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Enters the mode, and gives up before the model acts on the world with unfilled weights."""
        start_saving = Torch.START_SAVING.get()

        def saving(*args: Any) -> Any:
            self._on_act()  # it opens its file in native code
            return call_for_model(start_saving, *args)

        self._watching = True
        try:
            with Torch.START_SAVING.replaced(saving), self:
                yield
        finally:
            self._watching = False

    def skipping(self, load: Callable[[], Any]) -> Callable[[], Any]:
        """Wraps a function so that its draws are skipped. The generator must be seeded again after it."""

        def skipping() -> Any:
            self._skipping = True
            try:
                return call_for_model(load)
            finally:
                self._skipping = False
                self._has_missed_draws(torch.default_generator)

        skipping.__name__ = name_of(load).removesuffix("()")
        return skipping

    def on_op(self, func: Any, args: tuple[Any, ...], kwargs: Keywords) -> Any:
        result = None
        if _is_blind(func):
            result = self._skip_call(self.unfilled, func, args, kwargs) if self.unfilled else None
        elif _draws(func) and not _is_on_meta(args, kwargs):
            result = self._skip_draw(func, args, kwargs)
            given = [one for one in (*args, *kwargs.values()) if isinstance(one, torch.Generator)]
            generator = given[0] if given else torch.default_generator
            if result is None and self.unfilled and self._has_missed_draws(generator):
                self.unfilled.give_up()
        return call_for_model(func, *args, **kwargs) if result is None else result

    def _skip_draw(self, func: Any, args: tuple[Any, ...], kwargs: Keywords) -> Any:
        """Returns the unfilled result of a random call, or None if the call must be made."""
        if not self._skipping or func not in (*_FILLS, *_FACTORIES) or kwargs.get("generator"):
            return None
        if not is_plain(func, tensors_of(args)):
            return None
        target = args[0] if func in _FILLS else call_for_model(_aten.empty.memory_format, *args, **kwargs)
        if not (_is_own(target) and target.is_floating_point() and target.is_contiguous() and target.numel()):
            return None
        self._allowance -= target.numel()
        if self._allowance >= 0:
            return None
        unfilled = self.unfilled = self.unfilled or Unfilled()
        if not unfilled.guarded:
            return None
        one = torch.empty(1, dtype=target.dtype, device="cpu")  # on which the call raises what it would
        fill, settings = (func, args[1:]) if func in _FILLS else (_aten.uniform_.default, ())
        call_for_model(fill, one, *settings, generator=torch.Generator())
        if not self._has_missed_draws(torch.default_generator):
            state = torch.default_generator.get_state()
            state[_WORDS] = 0
            torch.default_generator.set_state(state)
            self._marked_states.add(_state_of(torch.default_generator))
        unfilled.add(target)
        return target

    def _skip_call(self, unfilled: Unfilled, func: Any, args: tuple[Any, ...], kwargs: Keywords) -> Any:
        """Returns the unfilled result of a call on unfilled tensors, or None if the call must be made."""
        given = tensors_of((args, kwargs))
        if not (is_plain(func, given) and all(one.is_cpu and is_dense(one) for one in given)):
            return None
        missing = [one for one in given if one in unfilled]
        if not missing or not all(_is_only_data(func, one) for one in missing):
            return None
        if _does_more(func, args, kwargs, given):
            return None
        written = args[:1] if func._schema.is_mutable else ()

        def on_zeros() -> Any:
            zeros = {id(one): zeros_like(one) for one in (*missing, *written)}
            listed, named = tree_map_only(torch.Tensor, lambda one: zeros.get(id(one), one), (args, kwargs))
            try:
                return func(*listed, **named)
            except Exception:  # the real call words it
                unfilled.give_up()

        repeats = all(_is_only_data(func, one) for one in given)  # an index may be out of range
        result = self._result_types.result(func, args, kwargs, on_zeros) if repeats else on_zeros()
        result = written[0] if written else result
        for tensor in tensors_of(result):
            unfilled.add(tensor)
        return result

    def _has_missed_draws(self, generator: Any) -> bool:
        """Returns whether a generator has the mark. Gives up if something has drawn from it since, unseen."""
        if not self.unfilled or any((state := _state_of(generator))[_WORDS]):
            return False
        if state not in self._marked_states:
            self.unfilled.give_up()
        return True

    def _on_audit(self, event: str, args: tuple[Any, ...]) -> None:
        if self._watching and _is_models_act(event, args):
            self._on_act()

    def _on_act(self) -> None:
        """Has a model that acts on the world skip nothing, as giving up could leave a file half written."""
        self._skipping = False
        if self.unfilled:
            self._watching = False  # giving up is an act too
            self.unfilled.give_up()


def _is_models_act(event: str, args: tuple[Any, ...]) -> bool:
    """Returns whether an audit event starts a thread or reaches outward, but for an import or a rehearsal."""
    if event != "_thread.start_new_thread" and not reaches_outward(event, args):
        return False
    target = args[0] if args else None
    if (isinstance(target, str) and "__pycache__" in target) or (event == "open" and isinstance(target, int)):
        return False
    return all(frame.f_code is not Rehearsal.__init__.__code__ for frame in frames_from(sys._getframe()))


@cache
def _draws(func: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in func.tags


def _is_on_meta(args: tuple[Any, ...], kwargs: Keywords) -> bool:
    """Returns whether a call is made on the meta device, as in a rehearsal. No generator is read there."""
    device, given = kwargs.get("device"), tensors_of((args, kwargs))
    return bool(device.type == "meta" if device else given and all(one.is_meta for one in given))


@cache
def _is_blind(func: Any) -> bool:
    """Returns whether an op only computes tensors, and nothing else depends on its floats."""
    schema = func._schema
    pointwise = torch.Tag.pointwise in func.tags and not _draws(func)
    written = [one for one in schema.arguments[1:] if one.alias_info and one.alias_info.is_write]
    listed = pointwise or _BLIND_TO_VALUES.fullmatch(schema.name.removeprefix("aten::"))
    only_tensors = all(str(one.type) == "Tensor" for one in schema.returns)
    return bool(listed) and only_tensors and not (written or func.is_view)


def _is_only_data(func: Any, tensor: Any) -> bool:
    """Returns whether a tensor is neither an index, nor a mask that selects, nor a number that is checked."""
    is_mask = tensor.dtype is torch.bool and torch.Tag.pointwise in func.tags
    return bool(tensor.dim()) and (tensor.is_floating_point() or is_mask)


def _does_more(func: Any, args: tuple[Any, ...], kwargs: Keywords, given: list[Any]) -> bool:
    """Returns whether this call of an op has an effect or an error that a call on zeros would not show."""
    if func is _aten.native_batch_norm.default:
        return bool(args[5]) and len(tensors_of(args[3:5])) > 0  # it updates the running statistics
    if func._schema.is_mutable:
        storages = [one.untyped_storage() for one in given]  # torch refuses operands that overlap
        return not _is_own(args[0]) or any(one is storages[0] for one in storages[1:])
    return kwargs.get("device") not in (None, given[0].device)


def _is_own(tensor: Any) -> bool:
    """Returns whether only torch sees a tensor's memory, and not numpy, a file or another process."""
    return bool(tensor.is_cpu and is_dense(tensor) and tensor.untyped_storage().resizable())


def _state_of(generator: Any) -> bytes:
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        return bytes(generator.get_state().numpy())
