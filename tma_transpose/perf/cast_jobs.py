"""The casts of an fp8 training step and of serving, each with the work that leads to it."""

from collections.abc import Callable
from math import ceil
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import tma_transpose as tt

QUERIES_PER_KEY, EXPERTS, BLOCK = 4, 24, 128


class CastJob(NamedTuple):
    function: Callable[..., Tensor]
    others: Callable[[Tensor], list[Tensor]]  # its last inputs, from the first
    block: str | None  # with which its result is quantized
    layouts: str = "both"
    has_roundings: bool = False  # a peer that does not round each step may be off by a share of the block's amax
    without_ours: Callable[..., Tensor] | None = None  # where `function` calls us

    @property
    def in_torch(self) -> Callable[..., Tensor]:
        return self.without_ours or self.function


def _dequantizing(block: tuple[int, int], scales: Callable[[Tensor], list[Tensor]], again: str | None) -> CastJob:
    def in_torch(data: Tensor, scale: Tensor) -> Tensor:
        spread = scale.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
        return (data.float() * spread[: len(data), : data.shape[1]]).bfloat16()

    return CastJob(lambda data, scale: tt.dequantize(data, scale, block), scales, again, "transposed", True, in_torch)


def _swiglu_backward(gradient: Tensor, x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return torch.cat([torch.ops.aten.silu_backward(gradient * up, gate), gradient * functional.silu(gate)], -1)


def _rope_backward(q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    def turned_back(gradient: Tensor) -> Tensor:
        low, high = (gradient * sin).chunk(2, -1)
        return gradient * cos + torch.cat([high, -low], -1)

    return torch.cat([x.transpose(1, 2).flatten(2) for x in (turned_back(q), turned_back(k), v)], -1).flatten(0, 1)


def _random(x: Tensor, *shape: int) -> Tensor:
    return torch.randn(shape, dtype=x.dtype if x.itemsize > 1 else torch.float32, device=x.device)


def _beside_queries(q: Tensor) -> list[Tensor]:
    batch, heads, tokens, width = q.shape
    shapes = [(batch, heads // QUERIES_PER_KEY, tokens, width)] * 2 + [(tokens, width)] * 2
    return [_random(q, *shape) for shape in shapes]


CAST_JOBS = {
    "swiglu_backward": CastJob(
        _swiglu_backward, lambda x: [_random(x, len(x), 2 * x.shape[1])], "1x128", has_roundings=True
    ),
    "rope_backward": CastJob(_rope_backward, _beside_queries, "1x128", has_roundings=True),
    "stacked_experts": CastJob(
        lambda *weights: torch.stack(weights),
        lambda x: [_random(x, *x.shape) for _ in range(EXPERTS - 1)],
        "128x128",
        "transposed",
    ),
    "rows_to_columns": _dequantizing((1, BLOCK), lambda x: [_random(x, ceil(x.shape[1] / BLOCK), len(x)).T], "1x128"),
    "dequantize": _dequantizing((BLOCK, BLOCK), lambda x: [_random(x, *(ceil(n / BLOCK) for n in x.shape))], None),
    "gathered": CastJob(lambda x, index: x[index], lambda x: [torch.randperm(len(x), device=x.device)], "1x128"),
    "plain_rows": CastJob(lambda x: x, lambda _: [], "row", "plain"),
    "plain_1x128": CastJob(lambda x: x, lambda _: [], "1x128", "plain"),
}
