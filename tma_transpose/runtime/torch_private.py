"""Every private name of PyTorch that the package uses. Each is tested on the oldest and the newest torch.

Public functions exist for the stream, the device and allocation, but together they cost more than an eager call.
"""

from typing import Any

import torch
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack, _len_torch_function_stack
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.autograd import forward_ad
from torch.overrides import _get_current_function_mode_stack as function_modes
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "TorchDispatchMode",
    "current_device",
    "current_stream",
    "empty_strided_cuda",
    "function_modes",
    "is_mutating",
    "is_observed",
    "is_transformed",
    "set_grad_enabled",
    "storage_identity",
    "tree_flatten",
    "tree_map_only",
    "tree_unflatten",
]

# A build of torch with no CUDA lacks the first two.
current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
current_device: Any = getattr(torch._C, "_cuda_getDevice", None)
empty_strided_cuda: Any = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
set_grad_enabled = torch._C._set_grad_enabled  # what a function mode sees of torch.no_grad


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


def storage_identity(tensor: torch.Tensor) -> int:
    """Equal for a tensor and its views. Unlike an address, a fake tensor has one."""
    return int(tensor.untyped_storage()._cdata)
