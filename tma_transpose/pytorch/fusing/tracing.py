"""Follows a function's torch calls, and records them only when they differ from those of every earlier call.

The function's Python runs on every call, so nothing that it reads can go stale. Its calls are looked up in a tree of
steps, and answered with handles that have only shapes. At a refusal the handles become real tensors, and the function
goes on eagerly.
"""

from collections.abc import Callable, Sequence
from copy import copy
from threading import get_ident
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tma_transpose.errors import Unsupported
from tma_transpose.pytorch.fusing.calls import (
    NEVER,
    QUERIES,
    STEPS_ONLY_ON_HANDLES,
    WITHOUT_A_TENSOR,
    caller,
)
from tma_transpose.pytorch.fusing.keys import Keys, NoKernels, Returned
from tma_transpose.pytorch.fusing.loans import Loans, lend, new_handle
from tma_transpose.pytorch.fusing.numbers import may_become_a_tensor, with_a_tensor
from tma_transpose.pytorch.fusing.replay import replay
from tma_transpose.pytorch.fusing.stand_ins import StandIn
from tma_transpose.pytorch.fusing.steps import (
    ITS_ARGUMENT,
    RENAMING,
    Handle,
    Recording,
    Reference,
    Step,
    current_state,
    inference_mode_as,
    listed,
    raise_amax,
)
from tma_transpose.pytorch.fusing.trees import mapped
from tma_transpose.runtime.torch_private import (
    checkpoint_of,
    function_modes,
    is_held_by_autograd,
    is_transformed,
    pop_function_mode,
    push_function_mode,
    saved_tensor_hooks,
)


def current_trace() -> "Trace | None":
    if torch.compiler.is_compiling():
        return None
    return next((mode for mode in function_modes() if isinstance(mode, Trace) and not mode.is_eager), None)


class Trace(Keys, TorchFunctionMode):
    """One call. Only copies of a refusal are raised: a stored exception would tie its tensors into a cycle."""

    def __init__(
        self, root: Step, takes_device: Callable[[torch.device], bool], gives_verdict: bool = False, hooks: Any = None
    ) -> None:
        self.step, self._root, self._depth = root, root, 0
        Keys.__init__(self, takes_device, gives_verdict)
        self._may_differentiate, self._is_inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        self._thread, self._hooks = get_ident(), hooks
        self._numbers: dict[Step, tuple[Any, float]] = {}
        self._recording: Recording | None = None
        self._loans: Loans | None = None
        self.refusal: Unsupported | None = None
        self.branch: tuple[Step, Any] | None = None  # where it left the known steps
        self.is_eager = False  # PyTorch has made its calls so far, and gets the rest
        self.is_stopped = False  # it could not go on eagerly, and the function must run again
        self.keeps = False  # the function holds a handle beyond the call

    def follow(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], only_asks: bool = False
    ) -> Returned:
        """Once it is eager, the whole result is one leaf. With `only_asks`, a refusal outranks a later error."""
        returned: Returned | None = None
        try:
            returned = self._returned(self._call(function, args, kwargs, only_asks))
        finally:
            if (returned is None or self.is_stopped) and not self.is_eager and self.loans().held():
                self.eagerly(())  # a cache that it has built outlives the error
        if self.refusal is None and returned[2] not in self.step.following and (kept := self.loans().kept()):
            self.keeps = True
            kept[0][1].refuse("its result is kept beyond the call, and a kernel writes only results")
        return returned

    def _call(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], only_asks: bool) -> Any:
        push_function_mode(self)
        try:
            return function(*args, **kwargs)
        except Exception:
            if self.refusal is None or not (self.is_stopped or only_asks):
                raise
        finally:
            pop_function_mode()
        return None

    def loans(self) -> Loans:
        """For when it takes no more steps."""
        self._loans = self._loans or Loans(self.step)
        return self._loans

    def eagerly(self, keys: Sequence[int]) -> list[Tensor]:
        """Has PyTorch make the calls so far. Gives what `keys` stand for, and fills the handles that are still held."""
        self.is_eager = True
        with inference_mode_as(self._is_inference):
            values = replay(self.step, self.inputs, self._numbers)
            self.loans().fill(values, self.inputs, lambda handle: self._by_its_last_name(handle).key)
        return [values[key] for key in keys]

    def _refuse(self, refusal: Unsupported) -> None:
        """A replay would not reach into a graph that holds handles, and would save into the wrong checkpoint."""
        self.refusal, steps = refusal, self.step.path()
        if self._may_differentiate or any(step.call[1][0] for step in steps):
            is_in_graph = any(is_held_by_autograd(twin) for twin, _ in self.loans().held())
            has_entered = checkpoint_of(saved_tensor_hooks()) not in (None, checkpoint_of(self._hooks))
            self.is_stopped = is_in_graph or (has_entered and bool(steps))
        self.is_stopped |= is_transformed() and bool(steps)  # its wrappers hold handles too
        if not self.is_stopped:
            self.eagerly(())

    def raise_amax(self, cell: Tensor, x: Tensor) -> None:
        torch.overrides.handle_torch_function(raise_amax, (), cell, x)

    def recording(self) -> Recording:
        """Of the steps so far."""
        if self._recording is None or self._recording.takes_device is not self.takes_device:
            self._recording = Recording(self.takes_device)
            for step in self.step.path():
                self._recording.values |= step.named(self._recording.run(*step.call))
        return self._recording

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.is_eager:
            return function(*args, **(kwargs or {}))
        if function in QUERIES:
            args = mapped(Handle, self._by_its_last_name, args) if self._renamed else args
            return function(*args, **(kwargs or {}))
        if function in STEPS_ONLY_ON_HANDLES and not any(type(x) is Handle for x in args):
            return function(*args, **(kwargs or {}))
        if self.refusal is None:
            try:
                return self._take_step(function, args, kwargs or {})
            except NoKernels as error:
                refusal: Unsupported = copy(error)
            except Unsupported as error:
                refusal = type(error)(f"{caller(function)}: {error}")
            self._refuse(refusal)
        if self.is_stopped:
            raise Unsupported(str(self.refusal))
        return function(*args, **(kwargs or {}))

    def _take_step(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if is_transformed():
            raise Unsupported("it runs under a transform of torch.func")
        state, before = current_state(), self.step
        key = function, state, *map(self._key, args), self._key(tuple(kwargs.items())) if kwargs else None
        step = before.following.get(key)
        if step is None and not kwargs and may_become_a_tensor(function, args) and self._has_changed(key, *args):
            result = self._take_step(*with_a_tensor(function, *args), kwargs)
            self._numbers[self.step] = function, args[1]
            return result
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
            return args[0]
        return args[0] if step.result is ITS_ARGUMENT else lend(step, self._thread)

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
            # It may be the caller's own, which PyTorch then raises on the real tensors.
            return Unsupported(str(error).partition("\n")[0])
        if call[0] not in WITHOUT_A_TENSOR and not all(type(x) is StandIn or x is ITS_ARGUMENT for x in listed(result)):
            return Unsupported("its result is no tensor that a kernel could compute")
        handles = mapped(StandIn, lambda like: new_handle(like, self._may_differentiate), result)
        step = Step(self.step, call, handles)
        recording.values |= step.named(result)
        return step

    def _returned(self, result: Any) -> Returned:
        if self.refusal is None and not self.is_eager:
            try:
                return self._with_references(result)
            except Unsupported as error:
                refusal = copy(error)
            self._refuse(refusal)
        return [None if self.is_stopped else result], None, ()
