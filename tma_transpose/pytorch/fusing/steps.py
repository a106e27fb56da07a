"""The tree of a function's torch calls, and their recording on stand-ins."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from tma_transpose.errors import Unsupported
from tma_transpose.pytorch.fusing.recording import Recorder, input_at
from tma_transpose.pytorch.fusing.stand_ins import StandIn
from tma_transpose.pytorch.fusing.trees import mapped
from tma_transpose.runtime.torch_private import Hollow, is_any_autocast_enabled

# These change no value, only what their tensor's name stands for.
RENAMING = {
    getattr(Tensor, f"{name}_"): getattr(Tensor, name)
    for name in ("unsqueeze", "squeeze", "t", "transpose", "swapaxes", "swapdims")
}
ITS_ARGUMENT = object()  # the result of a step that returns its first argument


class Handle(Hollow):
    """One of an inexact dtype always requires a gradient, so that a custom autograd.Function leaves its mark on it."""

    key: int


@dataclass(slots=True)
class Reference:
    key: Any  # a handle's, or an input's position and description


@dataclass(eq=False)
class Step:
    """A call, after one particular series of calls."""

    before: "Step | None" = None
    call: tuple[Any, ...] = ()  # the function, the state of grad mode and autocast, and the arguments
    result: Any = None
    spares: dict[int, Any] = field(default_factory=dict)  # for each thread, the twins of `result` that it is lent
    following: dict[Any, Any] = field(default_factory=dict)  # steps, refusals, and what a finished trace came to
    changing: set[Any] = field(default_factory=set)  # the calls after it whose number has changed
    first_numbers: dict[Any, float] = field(default_factory=dict)  # of a root: for each depth and function below it

    def path(self) -> list["Step"]:
        steps, step = [], self
        while step.before is not None:
            steps.append(step)
            step = step.before
        return steps[::-1]

    def refuse(self, cause: str) -> None:
        """Later calls stop before this step."""
        following = self.before.following if self.before else {}
        following.update({key: Unsupported(cause) for key, step in list(following.items()) if step is self})

    def named(self, results: Any) -> dict[int, Any]:
        """Each of these results of the same call, under its handle's key."""
        pairs = zip(listed(self.result), listed(results), strict=True)
        return {handle.key: result for handle, result in pairs if type(handle) is Handle}


def raise_amax(cell: Tensor, x: Tensor) -> None:
    """`Recording` knows this step, and leaves it to a kernel."""
    if x.numel():
        cell.clamp_(min=x.float().abs().amax())


def saturating_cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`Recording` knows this step too, and drops its clamp, since a kernel's own cast saturates."""
    return x.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)


class Recording:
    def __init__(self, takes_device: Callable[[torch.device], bool]) -> None:
        self.takes_device, self.recorder = takes_device, Recorder(takes_device)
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
        with outside_inference_mode(), in_state(state):
            args, kwargs = mapped(Reference, self.value, arguments)
            if function is raise_amax:
                return self.amaxes.append((args[0], args[1].frozen()))
            if function is saturating_cast:
                function = Tensor.to
            if function in RENAMING and args[0].home.is_input and not args[0].views:
                raise Unsupported("it changes the shape of an input")
            if function == Tensor.data.__get__ and args[0].requires_grad and not args[0].home.is_input:  # type: ignore[attr-defined]
                raise Unsupported("a write through it would reach what eager saves for the gradient. Use `detach()`")
            if kwargs.get("requires_grad"):
                raise Unsupported("it makes a tensor that requires a gradient. Pass that as an argument")
            with _saving_values(), self.recorder.recording():
                result = RENAMING.get(function, function)(*args, **kwargs)
        return ITS_ARGUMENT if type(result) is StandIn and args and result is args[0] else result


def listed(result: Any) -> Sequence[Any]:
    return result if isinstance(result, list | tuple) else (result,)


def current_state() -> tuple[Any, ...]:
    if not is_any_autocast_enabled():
        return torch.is_grad_enabled(), False, False, torch.get_default_dtype()
    cuda = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
    cpu = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
    return torch.is_grad_enabled(), cuda, cpu, torch.get_default_dtype()


@contextlib.contextmanager
def default_dtype_as(dtype: torch.dtype) -> Iterator[None]:
    """It is the whole process's, so it is set only where it differs."""
    if (current := torch.get_default_dtype()) == dtype:
        yield
        return
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(current)


def inference_mode_as(is_on: bool) -> AbstractContextManager[Any]:
    return contextlib.nullcontext() if torch.is_inference_mode_enabled() == is_on else torch.inference_mode(is_on)


def outside_inference_mode() -> AbstractContextManager[Any]:
    return inference_mode_as(False)


def _saving_values() -> AbstractContextManager[Any]:
    """Autograd saves values and not tensors, and so the caller's own hooks, as of a checkpoint, see none."""
    return torch.autograd.graph.saved_tensors_hooks(lambda x: x.frozen() if type(x) is StandIn else x, lambda x: x)


def in_state(state: tuple[Any, ...]) -> AbstractContextManager[Any]:
    """Autocast is always entered anew, to turn its cache off."""
    return _entered(*state) if is_any_autocast_enabled() or state != current_state() else contextlib.nullcontext()


@contextlib.contextmanager
def _entered(is_grad_enabled: bool, cuda: Any, cpu: Any, default_dtype: torch.dtype) -> Iterator[None]:
    if default_dtype != torch.get_default_dtype():
        raise Unsupported("it changes the default dtype")
    with torch.set_grad_enabled(is_grad_enabled), contextlib.ExitStack() as stack:
        for device, dtype in (("cuda", cuda), ("cpu", cpu)):
            if dtype or torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, dtype or None, bool(dtype), cache_enabled=False))
        yield
