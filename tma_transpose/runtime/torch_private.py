"""Every private name of PyTorch that the package uses. Each is tested on the oldest and the newest torch.

Public functions exist for the stream, the device and allocation, but together they cost more than an eager call.
"""

import contextlib
import functools
import inspect
import operator
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack, _len_torch_function_stack
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.overrides import _get_current_function_mode_stack as function_modes
from torch.utils._device import DeviceContext
from torch.utils._pytree import tree_flatten, tree_unflatten

__all__ = [
    "REMARKS",
    "FakeTensorMode",
    "Hollow",
    "are_hooks_allowed",
    "base_of",
    "checkpoint_of",
    "current_device",
    "current_stream",
    "dispatching_to",
    "empty_strided_cuda",
    "function_mode_count",
    "function_modes",
    "has_memory",
    "is_any_autocast_enabled",
    "is_below_autograd",
    "is_held_by_autograd",
    "is_mutating",
    "is_observed",
    "is_transformed",
    "is_zero",
    "lazily_signed",
    "out_of_place",
    "pop_function_mode",
    "push_function_mode",
    "saved_tensor_hooks",
    "set_grad_enabled",
    "tree_flatten",
    "tree_unflatten",
    "whole_dispatcher",
    "without_autocast",
    "without_compiled_autograd",
    "without_modes",
]

# A build of torch with no CUDA lacks the first two.
current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
current_device: Any = getattr(torch._C, "_cuda_getDevice", None)
empty_strided_cuda: Any = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
set_grad_enabled = torch._C._set_grad_enabled  # what a function mode sees of torch.no_grad
push_function_mode, pop_function_mode = torch._C._push_on_torch_function_stack, torch._C._pop_torch_function_stack
function_mode_count = _len_torch_function_stack
without_modes = torch._C._DisableTorchDispatch
without_autocast = torch._C._DisableAutocast
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
is_below_autograd = functools.partial(
    torch._C._dispatch_tls_is_dispatch_key_excluded, torch.DispatchKey.AutogradFunctionality
)
are_hooks_allowed = torch._C._autograd._saved_tensors_hooks_is_enabled  # type: ignore[attr-defined]
saved_tensor_hooks = functools.partial(torch._C._autograd._top_saved_tensors_default_hooks, True)
is_zero = torch.Tensor._is_zerotensor  # autograd's zeros, at address 0
# What a function mode sees of an assertion, and of a label for the profiler.
REMARKS = {
    torch._assert,
    torch.ops.profiler._record_function_enter_new,
    torch.ops.profiler._record_function_exit._RecordFunction,
}
_LAYERS = "Python PythonTLSSnapshot Conjugate Negative ZeroTensor ADInplaceOrView AutogradFunctionality AutogradOther"
_LAYER_KEYS = functools.reduce(
    operator.or_, (torch.DispatchKeySet(getattr(torch.DispatchKey, name)) for name in _LAYERS.split())
)
AnyHollow = TypeVar("AnyHollow", bound="Hollow")


class Hollow(torch.Tensor):
    """A tensor on any device, with no memory. A fake tensor would import torch.compile, which takes seconds."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def like(cls: type[AnyHollow], layout: torch.Tensor, device: torch.device) -> AnyHollow:
        place = layout.shape, layout.stride(), layout.storage_offset()
        new: AnyHollow = torch.Tensor._make_wrapper_subclass(cls, *place, dtype=layout.dtype, device=device)
        if layout.is_conj() or layout.is_neg():
            torch._C._set_conj(new, layout.is_conj())
            torch._C._set_neg(new, layout.is_neg())
        return new

    def become(self, real: torch.Tensor) -> None:
        """Takes its place in autograd's graph too. `real` is left a detached alias, since a hook may have saved it.

        `torch.utils.swap_tensors` refuses a tensor that a view or a graph refers to.
        """
        alias = real.detach()
        torch._C._swap_tensor_impl(self, real)
        torch._C._swap_tensor_impl(real, alias)
        self.__class__ = torch.Tensor  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise RuntimeError("this tensor was kept from inside a fused function, and has no values. Return it instead.")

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


def whole_dispatcher() -> contextlib.AbstractContextManager[Any]:
    """Turns on the layers that are off in an operator's body. There `contiguous` would reach a mode as a view."""
    included, excluded = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
    return torch._C._ForceDispatchKeyGuard(included, excluded - _LAYER_KEYS)


@contextlib.contextmanager
def without_compiled_autograd() -> Iterator[None]:
    """For this thread alone, and with no import of the compiler."""
    set_compiler = torch._C._dynamo.compiled_autograd.set_autograd_compiler
    before = set_compiler(None, False)
    try:
        yield
    finally:
        set_compiler(*before)


def lazily_signed(x: torch.Tensor, is_conj: bool, is_neg: bool) -> torch.Tensor:
    x = x.conj() if is_conj else x
    return torch._neg_view(x) if is_neg else x


def has_memory(x: torch.Tensor) -> bool:
    """A sparse tensor has none of its own, and nor has one of vmap."""
    return torch._C._has_storage(x) and not is_zero(x)


def base_of(x: torch.Tensor) -> torch.Tensor:
    """The tensor of which autograd takes x for a view, or x."""
    return x if x._base is None else x._base


def is_held_by_autograd(x: torch.Tensor) -> bool:
    """Whether it has a place in a graph, also in that of a custom function that is still running."""
    return x.grad_fn is not None or x._use_count() > 1  # type: ignore[attr-defined]


def checkpoint_of(hooks: Any) -> tuple[Any, Any] | None:
    """If these saved-tensor hooks are a checkpoint's: what stands for that, and for its recomputation or None."""
    pack = hooks and inspect.unwrap(hooks[0])
    if getattr(pack, "__module__", None) != "torch.utils.checkpoint":
        return None
    cells = dict(zip(pack.__code__.co_freevars, pack.__closure__, strict=True))
    if "frame" in cells:
        return cells["frame"].cell_contents, None
    return cells["target_frame_ref"].cell_contents(), pack


def is_observed() -> bool:
    """Whether a tracer, a mode or a transform is watching, which a direct launch would bypass."""
    if _len_torch_dispatch_stack() or _is_tracing() or is_transformed():
        return True
    # A default device is a mode too, and watches nothing.
    return _len_torch_function_stack() > 0 and any(not isinstance(mode, DeviceContext) for mode in function_modes())


def is_transformed() -> bool:
    """Under torch.func or forward-mode gradients, for which a custom op has no rules."""
    return _are_functorch_transforms_active() or forward_ad._current_level >= 0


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
