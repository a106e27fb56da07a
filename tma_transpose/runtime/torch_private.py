"""The private names of PyTorch with which a call reads its thread's state. Each is tested on the oldest and newest.

Public functions exist for the stream, the device and allocation, but together they cost more than an eager call.
"""

import contextlib
import functools
import operator
import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.overrides import _get_current_function_mode_stack as function_modes
from torch.overrides import has_torch_function_unary
from torch.utils._device import DeviceContext

# A build of torch with no CUDA lacks the first two.
current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
current_device: Any = getattr(torch._C, "_cuda_getDevice", None)
empty_strided_cuda: Any = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
are_hooks_allowed = torch._C._autograd._saved_tensors_hooks_is_enabled  # type: ignore[attr-defined]
saved_tensor_hooks = functools.partial(torch._C._autograd._top_saved_tensors_default_hooks, True)
is_zero = torch.Tensor._is_zerotensor  # autograd's zeros, at address 0
assert_async = torch._assert_async  # on a GPU it waits for nothing
version_of: Callable[[torch.Tensor], int] = operator.attrgetter("_version")


@contextlib.contextmanager
def past_checkpoints() -> Iterator[None]:
    """Without the innermost modes, as far as they are a selective checkpoint's. It computes again what it missed."""
    with contextlib.ExitStack() as stack:
        while _len_torch_dispatch_stack():
            mode = torch._C._pop_torch_dispatch_stack(None)
            if type(mode).__module__ != "torch.utils.checkpoint":
                torch._C._push_on_torch_dispatch_stack(mode)
                break
            stack.callback(torch._C._push_on_torch_dispatch_stack, mode)
        yield


def is_below_autograd(layer: Any = torch.DispatchKey.AutogradFunctionality) -> bool:
    return torch._C._dispatch_tls_local_exclude_set().has(layer)


def base_of(x: torch.Tensor) -> torch.Tensor:
    """The tensor of which autograd takes x for a view, or x."""
    return x if x._base is None else x._base


def is_observed() -> bool:
    """Whether a tracer, a mode or a transform is watching, which a direct launch would bypass."""
    if _len_torch_dispatch_stack() or _is_tracing() or is_transformed():
        return True
    # A default device is a mode too, and watches nothing.
    return has_torch_function_unary(None) and any(not isinstance(mode, DeviceContext) for mode in function_modes())


def is_watched() -> bool:
    """As `is_observed`, by anything but a selective checkpoint."""
    if not is_observed():
        return False
    with past_checkpoints():
        return is_observed()


def is_transformed() -> bool:
    """Under torch.func or forward-mode gradients, for which a custom op has no rules."""
    return _are_functorch_transforms_active() or forward_ad._current_level >= 0


def add_joint_pass(apply: Callable[[torch.fx.Graph], int]) -> None:
    """Inductor runs it on a graph of both passes, before it chooses what to save. Its config's hooks are for users."""
    from torch._inductor.fx_passes.joint_graph import pass_patterns

    pass_patterns.append(SimpleNamespace(apply=apply))  # type: ignore[arg-type]


def is_inductor_loaded() -> bool:
    return "torch._inductor.compile_fx" in sys.modules
