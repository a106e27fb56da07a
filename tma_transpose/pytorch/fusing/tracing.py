"""Follows a function's torch calls, and records them only when they differ from those of every earlier call.

The function's Python runs on every call, so nothing that it reads can go stale. Its calls are looked up in a tree of
steps, and answered with handles that have only shapes.
"""

import contextlib
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from numbers import Number
from pathlib import Path
from types import EllipsisType, NoneType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tma_transpose.errors import Unsupported
from tma_transpose.pytorch.fusing.recording import Recorder, describe, input_at
from tma_transpose.pytorch.fusing.stand_ins import StandIn
from tma_transpose.runtime.signature import require_plain
from tma_transpose.runtime.torch_private import Hollow, function_modes, set_grad_enabled, tree_map_only

PROPERTIES = "shape ndim dtype device layout itemsize nbytes is_cuda is_cpu is_meta is_sparse is_nested is_quantized"
METHODS = "size dim ndimension stride numel nelement element_size get_device is_contiguous __len__"
BOTH_WAYS = "is_floating_point is_complex is_signed is_conj is_neg"
REQUIRES_GRAD = Tensor.requires_grad.__get__  # type: ignore[attr-defined]
QUERIES = {
    *(getattr(Tensor, name).__get__ for name in PROPERTIES.split()),
    *(getattr(Tensor, name) for name in f"{METHODS} {BOTH_WAYS}".split()),
    *(getattr(torch, name) for name in f"numel result_type {BOTH_WAYS}".split()),
    REQUIRES_GRAD,
    set_grad_enabled,
}
# These change no value, only what their tensor's name stands for.
RENAMING = {getattr(Tensor, f"{name}_"): getattr(Tensor, name) for name in ("unsqueeze", "squeeze", "t", "transpose")}
NEVER = (Tensor.data_ptr, Tensor.numpy, Tensor.tolist, Tensor.__repr__, Tensor.__format__, Tensor.requires_grad_)
PLAIN = (Number, str, NoneType, EllipsisType, torch.dtype, torch.device, torch.layout, torch.memory_format, type)
LIBRARIES = (Path(torch.__file__).parent, Path(__file__).parents[2])


class NoKernels(Unsupported):
    """PyTorch is the expected way to run these tensors, so it needs no warning."""


class Rejected(Unsupported):
    """PyTorch raised an error on the stand-ins. It may be the caller's own, which an eager run shows."""


class Handle(Hollow):
    """One of an inexact dtype always requires a gradient, so that a custom autograd.Function leaves its mark on it."""

    has_gradient: bool


@dataclass(frozen=True)
class Reference:
    key: Any  # a handle's id, or an input's position and description


@dataclass(eq=False)
class Step:
    """A call, after one particular series of calls."""

    before: "Step | None" = None
    call: tuple[Any, ...] = ()  # the function, the state of grad mode and autocast, and the arguments
    result: Any = None
    following: dict[Any, Any] = field(default_factory=dict)  # steps, refusals, and what a finished trace came to

    def path(self) -> list["Step"]:
        steps, step = [], self
        while step.before is not None:
            steps.append(step)
            step = step.before
        return steps[::-1]

    def eagerly(self, keys: Sequence[int], inputs: Sequence[Tensor]) -> list[Tensor]:
        """Makes the calls up to this one on real tensors, and gives what the handles of `keys` stand for."""

        def real(reference: Reference) -> Tensor:
            return values[reference.key] if isinstance(reference.key, int) else inputs[reference.key[0]]

        values: dict[int, Tensor] = {}
        for step in self.path():
            function, state, arguments = step.call
            args, kwargs = tree_map_only(Reference, real, arguments)
            with _in_state(*state):
                result = RENAMING.get(function, function)(*args, **kwargs)
            values |= zip(map(id, _listed(step.result)), _listed(result), strict=True)
        return [values[key] for key in keys]


def current_trace() -> "Trace | None":
    if torch.compiler.is_compiling():
        return None
    return next((mode for mode in function_modes() if isinstance(mode, Trace)), None)


def raise_amax(cell: Tensor, x: Tensor) -> None:
    """A step that `Recording` knows."""


class Recording:
    def __init__(self, takes_device: Callable[[torch.device], bool]) -> None:
        self.recorder = Recorder(takes_device)
        self.values: dict[Any, StandIn] = {}
        self.inputs: dict[int, StandIn] = {}
        self.amaxes: list[tuple[StandIn, StandIn]] = []  # each cell, and what it is raised to the largest of

    def value(self, reference: Reference) -> StandIn:
        if reference.key not in self.values:
            if isinstance(reference.key, int):
                raise Unsupported("it uses a tensor that it kept from an earlier call")
            self.values[reference.key] = self.inputs[reference.key[0]] = input_at(*reference.key)
        return self.values[reference.key]

    def run(self, function: Any, state: tuple[Any, ...], arguments: Any) -> Any:
        with torch.inference_mode(False), _in_state(*state):
            args, kwargs = tree_map_only(Reference, self.value, arguments)
            if function is raise_amax:
                return self.amaxes.append((args[0], args[1].frozen()))
            if function in RENAMING and args[0].home.is_input and not args[0].views:
                raise Unsupported("it changes the shape of an input")
            with self.recorder.recording():
                return RENAMING.get(function, function)(*args, **kwargs)

    def bind(self, handles: Any, results: Any) -> None:
        self.values |= zip(map(id, _listed(handles)), _listed(results), strict=True)


class Trace(TorchFunctionMode):
    """One call. `inputs` are the real tensors that it used, wherever it found them.

    A refusal stands even where the function catches it.
    """

    def __init__(self, root: Step, takes_device: Callable[[torch.device], bool]) -> None:
        super().__init__()
        self.step, self.inputs = root, list[Tensor]()
        self.branch: tuple[Step, Any] | None = None  # where it left the known steps
        self._takes_device, self._may_differentiate = takes_device, torch.is_grad_enabled()
        self._has_gradients = False
        self._input_keys: dict[int, Any] = {}
        self._renamed: dict[int, Handle] = {}
        self._recording: Recording | None = None
        self._refusal: Unsupported | None = None

    def __exit__(self, kind: Any, error: Any, trace: Any) -> None:
        super().__exit__(kind, error, trace)
        if self._refusal is not None and error is not self._refusal and isinstance(error, Exception | None):
            raise self._refusal

    def raise_amax(self, cell: Tensor, x: Tensor) -> None:
        torch.overrides.handle_torch_function(raise_amax, (), cell, x)

    def recording(self) -> Recording:
        """Of the steps so far."""
        if self._recording is None:
            self._recording = Recording(self._takes_device)
            for step in self.step.path():
                self._recording.bind(step.result, self._recording.run(*step.call))
        return self._recording

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in QUERIES:
            if function == REQUIRES_GRAD and type(args[0]) is Handle:
                return args[0].has_gradient
            args = tree_map_only(Handle, self._by_its_last_name, args) if self._renamed else args
            return function(*args, **(kwargs or {}))
        if self._refusal is None:
            try:
                return self._take_step(function, args, kwargs or {})
            except Unsupported as refusal:
                self._refusal = (
                    refusal if type(refusal) is NoKernels else type(refusal)(f"{_caller(function)}: {refusal}")
                )
        raise self._refusal

    def _take_step(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        state = _state()
        key = function, state, self.key(args), self.key(tuple(kwargs.items())) if kwargs else None
        step = None if self._recording else self.step.following.get(key)
        if step is None:
            arguments = tree_map_only(Tensor, lambda x: Reference(self.key(x)), (args, kwargs))
            step = self.step.following[key] = self._record((function, state, arguments))
            self.branch = self.branch or (self.step, key)
        if isinstance(step, Unsupported):
            raise type(step)(*step.args)
        self.step = step
        if function in RENAMING:
            self._renamed[id(args[0])] = step.result
            return args[0]
        return step.result

    def _record(self, call: tuple[Any, ...]) -> Step | Unsupported:
        recording = self.recording()
        try:
            result = NotImplemented if call[0] in NEVER else recording.run(*call)
        except Unsupported as refusal:
            return Unsupported(*refusal.args)
        except (RuntimeError, ValueError, TypeError, IndexError, ZeroDivisionError) as error:
            return Rejected(str(error).partition("\n")[0])
        is_silent = result is None and call[0] in (Tensor.__setitem__, raise_amax)
        if not is_silent and (result is None or not all(type(one) is StandIn for one in _listed(result))):
            return Unsupported("its result is no tensor that a kernel could compute")
        with torch.inference_mode(False):
            handles = tree_map_only(StandIn, self._handle, tuple(result) if isinstance(result, list) else result)
        recording.bind(handles, result)
        return Step(self.step, call, handles)

    def _handle(self, x: StandIn) -> Handle:
        handle = Handle.like(x.layout_, x.device)
        handle.has_gradient = x.requires_grad
        handle.requires_grad = self._may_differentiate and (x.is_floating_point() or x.is_complex())
        return handle

    def _by_its_last_name(self, handle: Handle) -> Handle:
        return self._renamed.get(id(handle), handle)

    def key(self, value: Any) -> Any:
        if type(value) is Handle:
            if self._has_gradients and value.grad_fn is not None:
                raise Unsupported(
                    "a custom autograd.Function has made this tensor, and its backward pass would be lost"
                )
            return id(self._by_its_last_name(value) if self._renamed else value)
        if isinstance(value, Tensor):
            return self._input_keys.get(id(value)) or self._new_input(value)
        if isinstance(value, list | tuple):
            return type(value), *map(self.key, value)
        if isinstance(value, slice) and not any(
            isinstance(end, Tensor) for end in (value.start, value.stop, value.step)
        ):
            return slice, repr(value)
        if not isinstance(value, (*PLAIN, range)):
            raise Unsupported(f"it is given a {type(value).__name__}, whose contents a kernel cannot follow")
        return type(value), repr(value)  # tells 1 from 1.0 and 0.0 from -0.0

    def _new_input(self, tensor: Tensor) -> Any:
        require_plain(tensor)
        is_cpu_scalar = tensor.is_cpu and not tensor.dim()
        if not tensor.numel() or not (is_cpu_scalar or self._takes_device(tensor.device)):
            raise NoKernels(f"a tensor is empty, or on {tensor.device}, which has no TMA kernels")
        self._has_gradients |= tensor.requires_grad
        key = self._input_keys[id(tensor)] = len(self.inputs), describe(tensor)
        self.inputs.append(tensor)
        return key


def _listed(result: Any) -> Sequence[Any]:
    return result if isinstance(result, list | tuple) else () if result is None else (result,)


def _state() -> tuple[Any, ...]:
    cuda = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
    cpu = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
    return torch.is_grad_enabled(), cuda, cpu, torch.get_default_dtype()


@contextlib.contextmanager
def _in_state(is_grad_enabled: bool, cuda: Any, cpu: Any, default_dtype: torch.dtype) -> Iterator[None]:
    if default_dtype != torch.get_default_dtype():
        raise Unsupported("it changes the default dtype")
    with torch.set_grad_enabled(is_grad_enabled), contextlib.ExitStack() as stack:
        for device, dtype in (("cuda", cuda), ("cpu", cpu)):
            if dtype or torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, dtype or None, bool(dtype), cache_enabled=False))
        yield


def _caller(function: Any) -> str:
    """The call as its author wrote it."""
    name = getattr(getattr(function, "__self__", None), "__name__", "") if function.__name__ == "__get__" else ""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    own = next(f for f in frames if not any(map(Path(f.f_code.co_filename).is_relative_to, LIBRARIES)))
    return f"`{name or function.__name__}` at {own.f_code.co_filename}:{own.f_lineno}"
