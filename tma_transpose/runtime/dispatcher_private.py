"""The private names of PyTorch with which operations are recorded: its dispatcher's layers, modes and schemas."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

Context = contextlib.AbstractContextManager[Any]
AnyTensor = TypeVar("AnyTensor", bound=torch.Tensor)


class Hollow(torch.Tensor):
    """A tensor on any device, with no memory. A fake tensor would have to know every operation."""

    @classmethod
    def like(cls: type[AnyTensor], layout: torch.Tensor, device: torch.device) -> AnyTensor:
        place = layout.shape, layout.stride(), layout.storage_offset()
        new: AnyTensor = torch.Tensor._make_wrapper_subclass(cls, *place, dtype=layout.dtype, device=device)
        return set_signs(new, layout.is_conj(), layout.is_neg())

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise RuntimeError(f"`{op}` needs the values of a tensor that stands for another")

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({tuple(self.shape)}, {self.dtype})"


@contextlib.contextmanager
def dispatching_to(mode: Any) -> Iterator[None]:
    """For this thread alone. Entering a TorchDispatchMode would also set a flag of the whole process."""
    torch._C._push_on_torch_dispatch_stack(mode)
    try:
        yield
    finally:
        torch._C._pop_torch_dispatch_stack(None)


def _layers(names: str) -> Any:
    keys = (torch.DispatchKeySet(getattr(torch.DispatchKey, name)) for name in names.split())
    return functools.reduce(operator.or_, keys)


_MODES, _AUTOCAST = _layers("Python PythonTLSSnapshot"), _layers("AutocastCPU AutocastCUDA")
_WHOLE = _MODES | _layers("Conjugate Negative ZeroTensor ADInplaceOrView AutogradFunctionality AutogradOther")


def present_dispatcher(excluding: Callable[[Any], Any] = lambda layers: layers) -> Callable[[], Context]:
    """Gives contexts in which the dispatcher has the layers that it has now."""
    included, excluded = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
    return functools.partial(torch._C._ForceDispatchKeyGuard, included, excluding(excluded))


def whole_dispatcher() -> Context:
    """Turns on the layers that are off in an operator's body. There `contiguous` would reach a mode as a view."""
    return present_dispatcher(lambda layers: layers - _WHOLE)()


def with_modes() -> Context:
    return present_dispatcher(lambda layers: layers - _MODES)()


def without_modes() -> Context:
    return present_dispatcher(lambda layers: layers | _MODES)()


def without_autocast() -> Context:
    return present_dispatcher(lambda layers: layers | _AUTOCAST)()


@contextlib.contextmanager
def without_compiled_autograd() -> Iterator[None]:
    """For this thread alone, and with no import of the compiler."""
    set_compiler = torch._C._dynamo.compiled_autograd.set_autograd_compiler
    before = set_compiler(None, False)
    try:
        yield
    finally:
        set_compiler(*before)


def set_signs(x: AnyTensor, is_conj: bool, is_neg: bool) -> AnyTensor:
    if is_conj or is_neg:
        torch._C._set_conj(x, is_conj)
        torch._C._set_neg(x, is_neg)
    return x


def is_mutating(op: Any) -> bool:
    return bool(op._schema.is_mutable)


@functools.cache
def out_of_place(op: Any) -> Any:
    """The twin of an operation in place, or None. Its overload may have another name: `pow.Scalar` takes a base."""

    def types(overload: Any) -> list[str]:
        return [str(argument.type) for argument in overload._schema.arguments]

    name = op.overloadpacket.__name__
    plain = getattr(torch.ops.aten, name.replace("__i", "__") if name.endswith("__") else name[:-1], None)
    if op.namespace != "aten" or not name.endswith("_") or plain is None:
        return None
    return next((twin for one in plain.overloads() if types(twin := getattr(plain, one)) == types(op)), None)
