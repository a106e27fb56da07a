"""Makes the calls of a graph on stand-ins, under the grad mode and the autocast that each has."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor, fx

from tma_transpose.errors import Unsupported
from tma_transpose.pytorch.fusing.recording import calls
from tma_transpose.pytorch.fusing.recording.recorder import Recorder
from tma_transpose.pytorch.fusing.recording.stand_ins import StandIn, Storage
from tma_transpose.pytorch.fusing.recording.trees import leaves, mapped
from tma_transpose.runtime.torch_private import base_of, version_of

# What PyTorch raises of a call that it does not take. On the real tensors it raises the same, or it does take it.
PYTORCHS_ERRORS = (RuntimeError, ValueError, IndexError, ZeroDivisionError, OverflowError)


@dataclass(frozen=True)
class State:
    """Of the calling thread, as far as it shapes a recording."""

    is_grad_enabled: bool
    autocasts: tuple[tuple[Any, ...], ...]  # the arguments of each, the outermost first
    default_dtype: torch.dtype

    @classmethod
    def present(cls) -> "State":
        on = (device for device in ("cpu", "cuda") if torch.is_autocast_enabled(device))
        autocasts = tuple((device, torch.get_autocast_dtype(device), True) for device in on)
        return cls(torch.is_grad_enabled(), autocasts, torch.get_default_dtype())

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if torch.is_inference_mode_enabled():
                stack.enter_context(torch.inference_mode(False))
            off = ((device, None, False) for device in ("cpu", "cuda") if torch.is_autocast_enabled(device))
            for device, dtype, is_enabled, *_ in (*off, *self.autocasts):
                stack.enter_context(torch.autocast(device, dtype, is_enabled, cache_enabled=False))
            if (dtype := torch.get_default_dtype()) != self.default_dtype:  # it is the whole process's
                stack.callback(torch.set_default_dtype, dtype)
                torch.set_default_dtype(self.default_dtype)
            stack.enter_context(torch.set_grad_enabled(self.is_grad_enabled))
            yield


class Interpreter:
    """`values` has a stand-in or a number for each node so far, and `numbers` one for each number that changes."""

    def __init__(self, recorder: Recorder, state: State) -> None:
        self.recorder, self.state = recorder, state
        self.values: dict[fx.Node, Any] = {}
        self.numbers: dict[fx.Node, StandIn] = {}
        self.saved: list[StandIn] = []  # what eager would save, in its order
        self.last_writes: dict[Storage, fx.Node] = {}
        self.unpack: Callable[[int], Tensor] | None = None  # a backward pass sets it
        own = weakref.proxy(self)  # the graph holds the hooks, out of the cycle collector's sight
        self._hooks = lambda x: own.pack(x), lambda place: own.unpack(place)

    def run(self, node: fx.Node) -> None:
        if calls.changes_state(node):
            self.state = self._after(node)
            return
        number = self.numbers.get(calls.changing_number(node))  # type: ignore[arg-type]
        args, kwargs = mapped(
            fx.Node,
            lambda x: number if number is not None and x is calls.changing_number(node) else self.values[x],
            (node.args, dict(node.kwargs)),
        )
        try:
            hooks = torch.autograd.graph.saved_tensors_hooks(*self._hooks)
            with self.state.entered(), hooks, self.recorder.recording():
                self.values[node] = self._call(node, args, kwargs)
        except PYTORCHS_ERRORS as error:
            raise Unsupported(str(error).partition("\n")[0]) from error

    def _call(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        if kwargs.get("requires_grad"):
            raise Unsupported("it makes a tensor that requires a gradient. Pass that as an argument")
        versions = [(x, version_of(x)) for x in leaves(StandIn, (args, kwargs))]
        inputs = (x for x, _ in versions if x.home.is_input and not x.requires_grad)
        detached = [x for x in inputs if cast(StandIn, base_of(x)).views]
        result = calls.called(node, args, kwargs)
        self.last_writes |= {x.home: node for x, version in versions if version_of(x) != version}
        if any(x.requires_grad for x in detached):
            raise Unsupported("it gives a gradient to a tensor that it has detached")
        if any(type(x) is not StandIn for x in leaves(Tensor, result)):
            raise Unsupported("its result is not an ordinary tensor")
        return result

    def _after(self, node: fx.Node) -> State:
        if (name := calls.name_of(node)) == calls.GRAD_MODE:
            return replace(self.state, is_grad_enabled=bool(node.args[0]))
        autocasts = self.state.autocasts
        return replace(
            self.state, autocasts=(*autocasts, node.args) if name == calls.ENTER_AUTOCAST else autocasts[:-1]
        )

    def pack(self, x: Any) -> int:
        if type(x) is not StandIn:
            raise Unsupported("autograd saves a tensor that no kernel could compute")
        x.home.is_saved = True
        self.saved.append(x)
        return len(self.saved) - 1
