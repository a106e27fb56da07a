"""The kinds of torch call that a trace tells apart, and who has made one."""

import traceback
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tma_transpose.pytorch.fusing.steps import raise_amax
from tma_transpose.runtime.torch_private import REMARKS, is_zero, set_grad_enabled

PROPERTIES = "shape ndim dtype device layout itemsize nbytes is_sparse is_nested is_quantized"
DEVICES = "is_cuda is_cpu is_meta is_mps is_xpu is_xla"
METHODS = "size dim ndimension stride numel nelement element_size get_device is_contiguous __len__"
BOTH_WAYS = "is_floating_point is_complex is_signed is_conj is_neg"
QUERIES = {
    *(getattr(Tensor, name).__get__ for name in f"{PROPERTIES} {DEVICES}".split()),
    *(getattr(Tensor, name) for name in f"{METHODS} {BOTH_WAYS}".split()),
    *(getattr(torch, name) for name in f"numel result_type promote_types can_cast device {BOTH_WAYS}".split()),
    is_zero,
    set_grad_enabled,
}
REQUIRES_GRAD = Tensor.requires_grad.__get__  # type: ignore[attr-defined]
STEPS_ONLY_ON_HANDLES = {*REMARKS, REQUIRES_GRAD}
WITHOUT_A_TENSOR = (Tensor.__setitem__, raise_amax, REQUIRES_GRAD)
NEVER = (
    *(Tensor.data_ptr, Tensor.numpy, Tensor.tolist, Tensor.__repr__, Tensor.__format__),
    *(Tensor.requires_grad_, Tensor.backward, torch.autograd.backward, torch.autograd.grad),
)
TORCH, PACKAGE = Path(torch.__file__).parent, Path(__file__).parents[2]


def caller(function: Any) -> str:
    """The call as its author wrote it."""
    name = getattr(getattr(function, "__self__", None), "__name__", "") if function.__name__ == "__get__" else ""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    own = next(f for f in frames if not any(map(Path(f.f_code.co_filename).is_relative_to, (TORCH, PACKAGE))))
    return f"`{name or function.__name__}` at {own.f_code.co_filename}:{own.f_lineno}"
