"""`fuse`: the pointwise operations and rearrangements of a function, as few kernels."""

import functools
import sys
import warnings
from collections.abc import Callable
from copy import copy
from types import CodeType, MethodType
from typing import TYPE_CHECKING, Any

from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from tma_transpose.errors import AlwaysNew, FaultWarning, InvalidParams, KernelFault, NoKernels, SetupError
from tma_transpose.planning.params import TransposeParams
from tma_transpose.runtime.torch_private import is_watched

if TYPE_CHECKING:
    from tma_transpose.pytorch.fusing.capture.following import Follower


class Fused:
    def __new__(cls, fn: Any, *_: Any) -> "Fused":
        """Python binds neither a module nor a bound method again. Dynamo in torch 2.11 would, given a `__get__`."""
        return super().__new__(Fused if isinstance(fn, MethodType | Module) else _Binding)

    def __init__(self, fn: Callable[..., Any], params: TransposeParams | None, strict: bool) -> None:
        if not callable(fn):
            raise TypeError(f"fn must be a function or a module, not {type(fn).__name__}")
        if not isinstance(params, TransposeParams | None):
            raise TypeError(f"params must be a TransposeParams, not a {type(params).__name__}")
        functools.update_wrapper(self, fn, updated=())
        self.fn, self.params, self.strict = fn, params, strict
        self._follower: Follower | None = None
        self._causes: set[str] = set()

    @property
    def __code__(self) -> CodeType:
        """torch.export reads it of a module's `forward`."""
        return self.fn.__code__

    def __prepare_scriptable__(self) -> Callable[..., Any]:
        return self.fn

    def __reduce__(self) -> str | tuple[Any, ...]:
        """As a decorator it has taken its function's name, and is pickled by that. Its caches never travel."""
        name = getattr(self, "__qualname__", "")
        is_global = getattr(sys.modules.get(self.__module__), name, None) is self
        return name if is_global else (Fused, (self.fn, self.params, self.strict))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return _traced(self.fn, *args, **kwargs)
        if is_watched():  # a tracer, a mode or a transform needs to see each operation
            return self.fn(*args, **kwargs)
        refusals: list[Exception] = []
        if (follower := self._follower) is None or follower.is_outdated():
            follower = self._new_follower()
        result = follower.follow(args, kwargs, refusals)
        if refusals:
            self._report(refusals)
        return result

    def _new_follower(self) -> "Follower":
        from tma_transpose.pytorch.fusing.capture.following import Follower, note  # loads Dynamo
        from tma_transpose.pytorch.fusing.planners import Planner

        self._follower = Follower(self.fn, Planner(self.params, self.strict, note))
        return self._follower

    def _report(self, refusals: list[Exception]) -> None:
        for refusal in refusals:
            if isinstance(refusal, NoKernels):
                continue
            if self.strict or isinstance(refusal, InvalidParams):
                raise copy(refusal)
            if (
                isinstance(refusal, KernelFault | SetupError | AlwaysNew)
                and (cause := str(refusal)) not in self._causes
            ):
                self._causes.add(cause)
                kind = FaultWarning if isinstance(refusal, KernelFault) else UserWarning
                warnings.warn(f"{getattr(self.fn, '__name__', 'the function')} runs eagerly: {cause}", kind, 3)


class _Binding(Fused):
    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else functools.partial(self, instance)


def _traced(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Under the user's own `torch.compile`."""
    from tma_transpose.pytorch.fusing.capture import under_compile

    under_compile.comptime(under_compile.begin)
    result = fn(*args, **kwargs)
    under_compile.comptime(under_compile.end)
    return result


def fuse(fn: Callable[..., Any] | None = None, params: TransposeParams | None = None, strict: bool = False) -> Any:
    """Run each chain of pointwise operations and rearrangements in `fn` as one kernel, with eager's results.

    PyTorch runs the rest, and `explain` lists both. `strict` raises Unsupported if PyTorch had to run any of it.
    It is also a decorator, with or without arguments.

    >>> @tt.fuse(strict=True)
    ... def activated(x, bias):
    ...     return (x + bias).relu().T.contiguous()
    >>> activated(torch.randn(64, 128, device="cuda"), torch.randn(128, device="cuda")).shape
    torch.Size([128, 64])
    """
    if fn is None:
        return functools.partial(fuse, params=params, strict=strict)
    return functools.partial(_traced, fn) if is_dynamo_compiling() else Fused(fn, params, strict)
