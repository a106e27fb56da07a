"""Follows a function's torch calls, and records them only when they differ from those of every earlier call.

The function's Python runs on every call, so nothing that it reads can go stale. Its calls are looked up in a tree of
steps, and answered with handles that have only shapes.
"""

import gc
import traceback
import weakref
from collections.abc import Callable, Sequence
from copy import copy
from numbers import Number
from pathlib import Path
from types import EllipsisType, NoneType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tma_transpose.errors import Unsupported
from tma_transpose.pytorch.fusing.numbers import may_become_a_tensor, with_a_tensor
from tma_transpose.pytorch.fusing.recording import describe
from tma_transpose.pytorch.fusing.stand_ins import StandIn
from tma_transpose.pytorch.fusing.steps import (
    ITS_ARGUMENT,
    RENAMING,
    Handle,
    Recording,
    Reference,
    Step,
    current_state,
    listed,
    outside_inference_mode,
    raise_amax,
)
from tma_transpose.pytorch.fusing.trees import mapped
from tma_transpose.runtime.signature import require_plain
from tma_transpose.runtime.torch_private import (
    REMARKS,
    function_modes,
    is_zero,
    set_grad_enabled,
    tree_flatten,
)

PROPERTIES = "shape ndim dtype device layout itemsize nbytes is_sparse is_nested is_quantized"
DEVICES = "is_cuda is_cpu is_meta is_mps is_xpu is_xla"
METHODS = "size dim ndimension stride numel nelement element_size get_device is_contiguous __len__"
BOTH_WAYS = "is_floating_point is_complex is_signed is_conj is_neg"
QUERIES = {
    *(getattr(Tensor, name).__get__ for name in f"{PROPERTIES} {DEVICES}".split()),
    *(getattr(Tensor, name) for name in f"{METHODS} {BOTH_WAYS}".split()),
    *(getattr(torch, name) for name in f"numel result_type promote_types can_cast device {BOTH_WAYS}".split()),
    is_zero,
    set_grad_enabled,
}
REQUIRES_GRAD = Tensor.requires_grad.__get__  # type: ignore[attr-defined]
WITHOUT_A_TENSOR = (Tensor.__setitem__, raise_amax, REQUIRES_GRAD)
NEVER = (
    *(Tensor.data_ptr, Tensor.numpy, Tensor.tolist, Tensor.__repr__, Tensor.__format__),
    *(Tensor.requires_grad_, Tensor.backward, torch.autograd.backward, torch.autograd.grad),
)
EXACT = {int, bool, str, NoneType, EllipsisType, torch.dtype, torch.device, torch.layout, torch.memory_format}
PLAIN = (float, Number, str, range, type)
LIBRARIES = (Path(torch.__file__).parent, Path(__file__).parents[2])


class NoKernels(Unsupported):
    """PyTorch is the expected way to run these tensors, so it needs no warning."""


class Rejected(Unsupported):
    """PyTorch raised an error on the stand-ins. It may be the caller's own, which an eager run shows."""


# The leaves, with a Reference for each handle; their structure, or None for one tensor; and the handles' keys.
Returned = tuple[list[Any], Any, tuple[int, ...]]


def current_trace() -> "Trace | None":
    if torch.compiler.is_compiling():
        return None
    return next((mode for mode in function_modes() if isinstance(mode, Trace)), None)


class Trace(TorchFunctionMode):
    """One call. `inputs` are the real tensors that it used, wherever it found them.

    A refusal stands even where the function catches it. Only copies of one are raised, since a stored exception
    would tie the caller's tensors into a cycle.
    """

    def __init__(self, root: Step, takes_device: Callable[[torch.device], bool]) -> None:
        super().__init__()
        self.step, self._root, self._depth = root, root, 0
        self.inputs: list[Tensor] = []
        self.branch: tuple[Step, Any] | None = None  # where it left the known steps
        self._takes_device, self._may_differentiate = takes_device, torch.is_grad_enabled()
        self._has_gradients = False
        self._input_keys: dict[int, Any] = {}
        self._renamed: dict[int, Handle] = {}
        self._recording: Recording | None = None
        self._refusal: Unsupported | None = None
        self._lent: list[tuple[weakref.ref[Handle], Step, Any]] = []  # each with the place of its step in the tree

    def follow(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Returned:
        try:
            returned = self._returned(self._call(function, args, kwargs))
        except Unsupported as refusal:
            self._refusal = self._refusal or copy(refusal)
        if self._lent:
            self._fill_kept_handles()
        if self._refusal is not None:
            raise copy(self._refusal)
        return returned

    def _call(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        try:
            with self:
                return function(*args, **kwargs)
        except Exception:
            if self._refusal is None:  # or the function has answered the refusal with an error of its own
                raise
        return None

    def raise_amax(self, cell: Tensor, x: Tensor) -> None:
        torch.overrides.handle_torch_function(raise_amax, (), cell, x)

    def recording(self) -> Recording:
        """Of the steps so far."""
        if self._recording is None:
            self._recording = Recording(self._takes_device)
            for step in self.step.path():
                self._recording.values |= step.named(self._recording.run(*step.call))
        return self._recording

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in QUERIES:
            args = mapped(Handle, self._by_its_last_name, args) if self._renamed else args
            return function(*args, **(kwargs or {}))
        if (function in REMARKS or function == REQUIRES_GRAD) and not any(type(x) is Handle for x in args):
            return function(*args, **(kwargs or {}))
        if self._refusal is None:
            try:
                return self._take_step(function, args, kwargs or {})
            except NoKernels as refusal:
                self._refusal = copy(refusal)
            except Unsupported as refusal:
                self._refusal = type(refusal)(f"{_caller(function)}: {refusal}")
        raise copy(self._refusal)

    def _take_step(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        state, before = current_state(), self.step
        key = function, state, *map(self._key, args), self._key(tuple(kwargs.items())) if kwargs else None
        step = before.following.get(key)
        if step is None and not kwargs and may_become_a_tensor(function, args) and self._has_changed(key, *args):
            return self._take_step(*with_a_tensor(function, *args), kwargs)
        if step is None or self._recording:
            arguments = mapped(Tensor, lambda x: Reference(self._key(x)), (args, kwargs))
            step = before.following[key] = self._record((function, state, arguments))
            self.branch = self.branch or (before, key)
        if isinstance(step, Unsupported):
            raise copy(step)
        self.step = step
        self._depth += 1
        if function in RENAMING:
            self._renamed[args[0].key] = step.result
        if function in RENAMING or step.result is ITS_ARGUMENT:
            return args[0]
        if self._recording:
            return mapped(Handle, lambda handle: self._lend(handle, before, key), step.result)
        return step.result.copy() if type(step.result) is list else step.result  # the function may change a list

    def _has_changed(self, key: tuple[Any, ...], x: Tensor, number: float) -> bool:
        """Whether this call has had another number, at any shape. A constant stays one, since PyTorch may need it."""
        before, call = self.step, (key[0], key[2] if type(x) is Handle else None)
        if call not in before.changing:
            is_same = self._root.first_numbers.setdefault((self._depth, key[0]), number) == number
            if is_same or self.recording().value(Reference(key[2])).home.is_constant:
                return False
            before.changing.add(call)
        return True

    def _record(self, call: tuple[Any, ...]) -> Step | Unsupported:
        recording = self.recording()
        try:
            result = NotImplemented if call[0] in NEVER else recording.run(*call)
        except Unsupported as refusal:
            return Unsupported(*refusal.args)
        except (RuntimeError, ValueError, TypeError, IndexError, ZeroDivisionError) as error:
            return Rejected(str(error).partition("\n")[0])
        if call[0] not in WITHOUT_A_TENSOR and not all(type(x) is StandIn or x is ITS_ARGUMENT for x in listed(result)):
            return Unsupported("its result is no tensor that a kernel could compute")
        step = Step(self.step, call, mapped(StandIn, self._handle, result))
        recording.values |= step.named(result)
        return step

    def _handle(self, like: Tensor) -> Handle:
        with outside_inference_mode():
            handle = Handle.like(like, like.device)
        handle.key = id(handle)
        handle.requires_grad = self._may_differentiate and (like.is_floating_point() or like.is_complex())
        return handle

    def _lend(self, handle: Handle, before: Step, key: Any) -> Handle:
        """Nothing of ours holds the twin, so it outlives the call only if the function keeps it."""
        twin = self._handle(handle)
        twin.key = handle.key
        self._lent.append((weakref.ref(twin), before, key))
        return twin

    def _fill_kept_handles(self) -> None:
        """A cache that the function built gets its values. A later call that would keep them again runs eagerly."""
        if any(reference() is not None for reference, _, _ in self._lent):
            gc.collect()
        kept = [(twin, before, key) for reference, before, key in self._lent if (twin := reference()) is not None]
        self._lent.clear()
        if kept:
            _, before, key = kept[0]
            before.following[key] = Unsupported("its result is kept beyond the call, and a kernel writes only results")
            twins = [twin for twin, _, _ in kept]
            values = self.step.eagerly([self._by_its_last_name(twin).key for twin in twins], self.inputs)
            for twin, value in zip(twins, values, strict=True):
                torch.utils.swap_tensors(twin, value.view_as(value))

    def _by_its_last_name(self, handle: Handle) -> Handle:
        return self._renamed.get(handle.key, handle)

    def _returned(self, result: Any) -> Returned:
        if type(result) is Handle:
            return [Reference(key := self._key(result))], None, (key,)
        leaves, structure = ([result], None) if isinstance(result, Tensor) else tree_flatten(result, _is_size)
        for leaf in leaves:
            if not isinstance(leaf, Tensor | torch.Size | int | float | str | None):
                raise Unsupported(
                    f"it returns a {type(leaf).__name__}; return tensors, or tuples, lists or dicts of them"
                )
        leaves = [Reference(self._key(leaf)) if type(leaf) is Handle else leaf for leaf in leaves]
        return leaves, structure, tuple({leaf.key: None for leaf in leaves if type(leaf) is Reference})

    def _key(self, value: Any) -> Any:
        if (kind := type(value)) is Handle:
            if value.grad_fn is not None and (self._has_gradients or _leads_to_a_real_tensor(value.grad_fn)):
                raise Unsupported(
                    "a custom autograd.Function has made this tensor, and its backward pass would be lost"
                )
            return (self._by_its_last_name(value) if self._renamed else value).key
        if kind in EXACT:
            return kind, value
        if isinstance(value, Tensor):
            return self._input_keys.get(id(value)) or self._new_input(value)
        if isinstance(value, (list, tuple)):
            return kind, *map(self._key, value)
        if kind is slice and not any(isinstance(end, Tensor) for end in (value.start, value.stop, value.step)):
            return slice, repr(value)
        if not isinstance(value, PLAIN):
            raise Unsupported(f"it is given a {type(value).__name__}, whose contents a kernel cannot follow")
        return kind, repr(value)  # tells 0.0 from -0.0, and equals itself for NaN

    def _new_input(self, tensor: Tensor) -> Any:
        require_plain(tensor)
        (shape, _, _, device, _), requires_grad, _, _ = description = describe(tensor)
        is_taken = self._takes_device(device) if shape or not tensor.is_cpu else True
        if 0 in shape or is_zero(tensor) or not is_taken:
            raise NoKernels(f"a tensor has no memory, or is on {device}, which has no TMA kernels")
        self._has_gradients |= requires_grad
        key = self._input_keys[id(tensor)] = len(self.inputs), description
        self.inputs.append(tensor)
        return key


def _is_size(item: Any) -> bool:
    return type(item) is torch.Size


def _leads_to_a_real_tensor(node: Any) -> bool:
    """A custom function may give a gradient to an argument that its forward pass never reads."""
    if not isinstance(node, torch.autograd.function.BackwardCFunction):
        return type(getattr(node, "variable", None)) is not Handle
    return any(_leads_to_a_real_tensor(earlier) for earlier, _ in node.next_functions if earlier is not None)


def _caller(function: Any) -> str:
    """The call as its author wrote it."""
    name = getattr(getattr(function, "__self__", None), "__name__", "") if function.__name__ == "__get__" else ""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    own = next(f for f in frames if not any(map(Path(f.f_code.co_filename).is_relative_to, LIBRARIES)))
    return f"`{name or function.__name__}` at {own.f_code.co_filename}:{own.f_lineno}"
