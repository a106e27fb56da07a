"""`grouped_linear`."""

import torch
from torch import Tensor

from tma_transpose.fp8.checks import output_dtype
from tma_transpose.fp8.passes import applied
from tma_transpose.pytorch.portable import is_dtensor, require_tensor
from tma_transpose.runtime.torch_private import assert_async


def grouped_linear(x: Tensor, weight: Tensor, offsets: Tensor, *, recipe: str = "row") -> Tensor:
    """Each expert's rows of x (M, K), times its matrix of `weight` (G, N, K). `recipe` is "row" or "tensor".

    `offsets` has each expert's end row, and stays on the device. Rows past the last give zeros.

    >>> x, weight = torch.randn(100, 256, device="cuda"), torch.randn(3, 384, 256, device="cuda")
    >>> tt.fp8.grouped_linear(x, weight, torch.tensor([70, 70, 100], device="cuda")).shape
    torch.Size([100, 384])
    """
    dtype = output_dtype(x, weight, recipe, 3)
    require_tensor(offsets, "offsets")
    if recipe == "block":
        raise ValueError("PyTorch has no grouped GEMM for recipe='block'. Use 'row'")
    if is_dtensor(x) or is_dtensor(weight):
        raise ValueError("grouped_linear takes this rank's own tokens and experts. Pass `to_local()` of a DTensor")
    is_vector = offsets.dtype in (torch.int32, torch.int64) and offsets.shape == weight.shape[:1]
    if x.dim() != 2 or not is_vector or offsets.device != x.device:
        raise ValueError(
            f"x must be a matrix, and offsets {weight.shape[0]} integers on {x.device}. They are {tuple(x.shape)}, "
            f"and {offsets.dtype} of shape {tuple(offsets.shape)} on {offsets.device}"
        )
    starts = torch.cat([offsets.new_zeros(1), offsets[:-1]])
    assert_async(
        ((starts <= offsets) & (offsets <= x.shape[0])).all(),
        "offsets must not decrease, and must lie between 0 and the number of rows of x",
    )
    return applied(x, weight, None, offsets.int().contiguous(), recipe, dtype)
