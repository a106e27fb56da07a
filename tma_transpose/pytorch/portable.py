"""Decides when the torch functions leave a call to PyTorch, so that a model runs anywhere."""

import logging
import sys
import warnings
from collections.abc import Callable
from functools import cache

import torch
from torch._C import (
    _are_functorch_transforms_active,
    _is_tracing,
    _len_torch_dispatch_stack,
    _len_torch_function_stack,
)
from torch.autograd import forward_ad
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from tma_transpose.errors import SetupError, Unsupported
from tma_transpose.nvfuser.stack import find_stack
from tma_transpose.runtime import launch
from tma_transpose.runtime.call import Call

logger = logging.getLogger("tma_transpose")


@cache
def has_kernels(device: torch.device) -> bool:
    try:
        launch.gpu_of(device)
        find_stack()
    except Unsupported as refusal:
        logger.info("PyTorch runs this call: %s", refusal)
    except SetupError as error:
        warn_once(str(error))
    else:
        return True
    return False


def call_or_none(device: torch.device, build: Callable[[], Call]) -> Call | None:
    try:
        return build() if has_kernels(device) else None
    except Unsupported as refusal:
        logger.info("PyTorch runs this call: %s", refusal)
    except SetupError as error:
        warn_once(str(error))
    return None


@cache
def warn_once(cause: str) -> None:
    warnings.warn(f"tma_transpose uses PyTorch's own kernels: {cause}", stacklevel=2)


def is_observed() -> bool:
    """Whether a tracer, a mode or a transform is watching, which a direct launch would bypass."""
    if _len_torch_dispatch_stack() or _is_tracing() or is_transformed():
        return True
    # A default device is a mode too, and watches nothing.
    has_modes = _len_torch_function_stack() > 0
    return has_modes and any(not isinstance(mode, DeviceContext) for mode in _get_current_function_mode_stack())


def is_transformed() -> bool:
    """Under torch.func or forward-mode gradients, for which a custom op has no rules."""
    return _are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_dtensor(tensor: torch.Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # importing it takes most of a second
    return module is not None and isinstance(tensor, module.DTensor)
