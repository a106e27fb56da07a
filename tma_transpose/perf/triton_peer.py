"""The peer that a Triton user would write: a descriptor load, `.T`, and a descriptor store."""

# mypy: disable-error-code="misc, untyped-decorator, no-untyped-def"
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from tma_transpose.pytorch.permute import INTEGERS


@triton.jit
def _transpose(source: tl.tensor_descriptor, target: tl.tensor_descriptor, tile: tl.constexpr) -> None:
    row, column = tl.program_id(0) * tile, tl.program_id(1) * tile
    target.store([column, row], source.load([row, column]).T)


def triton_transpose(tile: int, x: torch.Tensor) -> list[torch.Tensor]:
    out = x.new_empty(x.shape[::-1])
    maps = (TensorDescriptor.from_tensor(tensor.view(INTEGERS[x.itemsize]), [tile, tile]) for tensor in (x, out))
    _transpose[triton.cdiv(x.shape[0], tile), triton.cdiv(x.shape[1], tile)](*maps, tile)
    return [out]
