"""Sorts tokens by expert, and back. No size depends on a tensor's values, so the host never waits for the GPU."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tma_transpose.pytorch.portable import require_tensor
from tma_transpose.runtime.torch_private import assert_async


class Routing(NamedTuple):
    """Tokens sorted by expert, with one row for each choice. Neither `gather` nor `combine` needs atomics."""

    tokens: Tensor  # the token of each row, or -1 for padding
    offsets: Tensor  # each expert's end row
    rows: Tensor  # (tokens, k): the row of each choice

    def gather(self, x: Tensor) -> Tensor:
        """From (tokens, K) to (rows, K), with zeros for the padding."""
        if x.dim() != 2 or x.shape[0] != self.rows.shape[0]:
            raise ValueError(f"x has shape {tuple(x.shape)}, and must be a matrix of {self.rows.shape[0]} tokens")
        gathered: Tensor = _Gather.apply(x, self.tokens, self.rows)
        return gathered

    def combine(self, y: Tensor, weights: Tensor) -> Tensor:
        """From (rows, N) to (tokens, N): the sum of each token's rows, times its `weights` (tokens, k)."""
        if y.dim() != 2 or y.shape[0] != self.tokens.shape[0] or weights.shape != self.rows.shape:
            raise ValueError(
                f"y is {tuple(y.shape)} and weights are {tuple(weights.shape)}. "
                f"They must be ({self.tokens.shape[0]}, N) and {tuple(self.rows.shape)}"
            )
        combined: Tensor = _Combine.apply(y, weights.to(y.dtype), self.tokens, self.rows)
        return combined


def route(choices: Tensor, experts: int, multiple: int = 16) -> Routing:
    """`choices` (tokens, k) has each token's experts, as `topk` gives them. It pads each expert's rows to `multiple`.

    >>> routing = tt.fp8.route(torch.tensor([[2], [0], [2]]), 3, multiple=2)
    >>> routing.tokens.tolist(), routing.offsets.tolist()
    ([1, -1, 0, 2, -1, -1], [2, 2, 4])
    """
    require_tensor(choices, "choices")
    if choices.dim() != 2 or choices.dtype not in (torch.int32, torch.int64) or experts < 1 or multiple < 1:
        raise ValueError(
            f"choices must be integers of shape (tokens, k), and experts and multiple at least 1. "
            f"They are {choices.dtype} of shape {tuple(choices.shape)}, {experts} and {multiple}"
        )
    assert_async(((choices >= 0) & (choices < experts)).all(), "each choice must be at least 0, and below `experts`")
    ranked, order = choices.flatten().sort(stable=True)
    ends = torch.searchsorted(ranked, torch.arange(experts, device=choices.device), right=True)
    padding = -ends.diff(prepend=ends.new_zeros(1)) % multiple
    added = padding.cumsum(0)
    rows = torch.arange(choices.numel(), device=choices.device) + (added - padding).index_select(0, ranked)
    most = (choices.numel() + experts * (multiple - 1)) // multiple * multiple
    tokens = rows.new_full((most,), -1).scatter(0, rows, order // max(choices.shape[1], 1))
    return Routing(tokens, (ends + added).int(), rows.scatter(0, order, rows).view(choices.shape))


def _gathered(x: Tensor, tokens: Tensor) -> Tensor:
    return torch.where(tokens[:, None] >= 0, x[tokens], 0) if x.shape[0] else x.new_zeros(tokens.shape[0], x.shape[1])


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, tokens: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        return _gathered(x, tokens)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient[ctx.saved_tensors[0]].sum(1), None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, weights: Tensor, tokens: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(y, weights, tokens, rows)
        return (y[rows] * weights[..., None]).sum(1, dtype=y.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        y, weights, tokens, rows = ctx.saved_tensors
        by_row = weights.new_zeros(tokens.shape).scatter(0, rows.flatten(), weights.flatten())
        return _gathered(gradient, tokens) * by_row[:, None], (y[rows] * gradient[:, None]).sum(2), None, None
