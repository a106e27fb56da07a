"""The recipes of `quantize` as a user writes them without it: in PyTorch, and with torchao's kernels."""

import importlib.util
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from tma_transpose.ir.recipes import BLOCKS

FP8, LARGEST, FLOOR = torch.float8_e4m3fn, 448.0, 1e-12


def in_torch(x: Tensor, block: str) -> list[Tensor]:
    """Both layouts. A square block is cast once."""
    data, scale = one_layout(x, block)
    if BLOCKS[block][0] == 1:
        return [data, scale, *one_layout(x.mT, block)]
    return [data, scale, data.mT.contiguous(), scale.mT.contiguous()]


def one_layout(x: Tensor, block: str) -> tuple[Tensor, Tensor]:
    lines, length = x.shape[-2:]
    down, across = (extent or size for extent, size in zip(BLOCKS[block], (lines, length), strict=True))
    if lines % down or length % across:
        x = functional.pad(x, (0, -length % across, 0, -lines % down))
    blocks = x.unflatten(-1, (-1, across)).unflatten(-3, (-1, down))
    amax = blocks.abs().amax((-3, -1), keepdim=True).float().clamp(min=FLOOR)
    if block == "1x32":
        exponent = ((amax * (1 / LARGEST)).view(torch.int32) + 0x7FFFFF) >> 23
        scale, factor = (
            exponent.to(torch.uint8).view(torch.float8_e8m0fnu),
            ((254 - exponent) << 23).view(torch.float32),
        )
    else:
        factor = torch.full_like(amax, LARGEST) / amax
        scale = 1 / factor
    data = (blocks * factor).clamp(-LARGEST, LARGEST).to(FP8).reshape(x.shape)[..., :lines, :length]
    scale = scale.squeeze((-3, -1))
    return data.contiguous(), scale.mT.contiguous().mT if block == "1x128" else scale.contiguous()


def in_torchao(x: Tensor, block: str) -> Callable[[Tensor], list[Tensor]] | None:
    """Its two Triton kernels, one for each layout. None where it is not installed, or does not take x."""
    is_whole = x.dim() == 2 and not any(size % 128 for size in x.shape)
    if block not in ("1x128", "128x128") or not is_whole or importlib.util.find_spec("torchao") is None:
        return None
    from torchao.prototype.blockwise_fp8_training import kernels

    def activations(x: Tensor) -> list[Tensor]:
        return [
            *kernels.triton_fp8_blockwise_act_quant_lhs(x),
            *kernels.triton_fp8_blockwise_act_quant_transposed_lhs(x),
        ]

    def weights(x: Tensor) -> list[Tensor]:
        """Each gives a GEMM's right operand, which is column-major."""
        plain = kernels.triton_fp8_blockwise_weight_quant_transposed_rhs(x)
        return [result.T for result in (*plain, *kernels.triton_fp8_blockwise_weight_quant_rhs(x))]

    return activations if block == "1x128" else weights
