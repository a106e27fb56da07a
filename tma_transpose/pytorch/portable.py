"""Decides when the torch functions leave a call to PyTorch, so that a model runs anywhere."""

import logging
import sys
import warnings
from collections.abc import Hashable
from functools import cache
from math import prod

import torch

from tma_transpose.errors import FaultWarning, KernelFault, SetupError, Unsupported
from tma_transpose.runtime import launch, nvrtc
from tma_transpose.runtime.call import Call
from tma_transpose.runtime.shape_classes import Analyze, ShapeClasses, Tensors
from tma_transpose.runtime.signature import PLAIN_TYPES, is_lazy, require_memory
from tma_transpose.runtime.torch_private import is_observed

logger = logging.getLogger("tma_transpose")
CLASSES = ShapeClasses(is_stored=True)
REMEMBERED_SHAPES = 1024  # by each call


@cache
def has_kernels(device: torch.device) -> bool:
    try:
        launch.gpu_of(device)
        nvrtc.library()
    except (Unsupported, SetupError) as refusal:
        report(refusal)
        return False
    return True


def call_or_none(analyze: Analyze, tensors: Tensors, *settings: Hashable) -> Call | None:
    """As `ShapeClasses.call_for`, or None where PyTorch is to run it."""
    assert tensors[0] is not None
    shape, _, _, device, _ = tensors[0]
    if 0 in shape or not has_kernels(device):
        return None
    for tensor in filter(None, tensors):
        require_memory(tensor)
    try:
        return CLASSES.call_for(device, analyze, tensors, *settings)
    except (Unsupported, SetupError, KernelFault) as refusal:
        report(refusal)
        return None


def report(refusal: Exception) -> None:
    if isinstance(refusal, KernelFault):
        warnings.warn(f"PyTorch runs this call: {refusal}", FaultWarning, stacklevel=2)
    elif isinstance(refusal, SetupError):
        warn_once(str(refusal))
    else:
        logger.info("PyTorch runs this call: %s", refusal)


@cache
def warn_once(cause: str) -> None:
    warnings.warn(f"tma_transpose uses PyTorch's own kernels: {cause}", stacklevel=2)


def require_tensor(x: object, name: str = "x") -> None:
    if not isinstance(x, torch.Tensor):
        remedy = ". torch.from_dlpack makes one, with no copy" if hasattr(x, "__dlpack__") else ""
        raise TypeError(f"{name} must be a tensor, not {type(x).__name__}{remedy}")


def refuse_array(x: object, name: str) -> None:
    """For what may also be a number, as an array of one element is."""
    if hasattr(x, "__dlpack__") and prod(getattr(x, "shape", ())) != 1:
        require_tensor(x, name)


def is_direct(*tensors: torch.Tensor | None) -> bool:
    """Whether a call with no gradient may pass the dispatcher by: nothing watches, and memory is all that they are."""
    if torch.compiler.is_compiling() or is_observed():
        return False
    return all(x is None or (type(x) in PLAIN_TYPES and not is_lazy(x)) for x in tensors)


def is_being_fused() -> bool:
    """Where Dynamo follows a function for `fuse`, it answers this call with True."""
    return False


def must_write_by_copy() -> bool:
    """Inductor loses track of a custom op's write into an input: a later `roll` races, and a `clone` is an alias."""
    return torch.compiler.is_compiling() and not is_being_fused()


def is_dense(x: torch.Tensor) -> bool:
    """Dynamo takes no sparse tensor, and lets no backward pass ask for a layout."""
    return (torch.compiler.is_dynamo_compiling() or x.layout is torch.strided) and not x.is_nested


def is_dtensor(tensor: torch.Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # importing it takes most of a second
    return module is not None and isinstance(tensor, module.DTensor)
