"""The layers whose training step the benchmark times."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

import tma_transpose as tt

HEAD, QUERIES_PER_KEY = 128, 4
GroupedLinear = Callable[[Tensor, Tensor, Tensor], Tensor]


class LlamaBlock(nn.Module):
    cos: Tensor
    sin: Tensor

    def __init__(self, width: int, hidden: int, length: int) -> None:
        super().__init__()
        keys = width // QUERIES_PER_KEY
        self.q, self.k, self.v, self.out = (nn.Linear(width, size, False) for size in (width, keys, keys, width))
        self.gate, self.up = nn.Linear(width, hidden, False), nn.Linear(width, hidden, False)
        self.down = nn.Linear(hidden, width, False)
        self.norms = nn.ModuleList(nn.RMSNorm(width, 1e-5) for _ in range(2))
        angles = torch.arange(length).outer(1e4 ** -torch.linspace(0, 1, HEAD // 2)).repeat(1, 2)
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norms[0](x)
        q, k, v = (layer(normed).unflatten(-1, (-1, HEAD)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        mixed = functional.scaled_dot_product_attention(
            self._rope(q), self._rope(k), v, is_causal=True, enable_gqa=True
        )
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        normed = self.norms[1](x)
        y: Tensor = x + self.down(functional.silu(self.gate(normed)) * self.up(normed))
        return y

    def _rope(self, x: Tensor) -> Tensor:
        low, high = x.chunk(2, -1)
        return x * self.cos + torch.cat([-high, low], -1) * self.sin


class Experts(nn.Module):
    def __init__(self, width: int, hidden: int, count: int, chosen: int, product: GroupedLinear) -> None:
        super().__init__()
        self.router, self.chosen, self.product = nn.Linear(width, count, False), chosen, product
        shapes = (hidden, width), (hidden, width), (width, hidden)
        self.gate, self.up, self.down = (nn.Parameter(torch.randn(count, *one) / one[1] ** 0.5) for one in shapes)

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, -2)
        weights, choices = self.router(tokens).softmax(-1).topk(self.chosen)
        routing = tt.fp8.route(choices, len(self.gate))
        rows = routing.gather(tokens)
        gate, up = (self.product(rows, weight, routing.offsets) for weight in (self.gate, self.up))
        return routing.combine(self.product(functional.silu(gate) * up, self.down, routing.offsets), weights).view_as(x)


def in_bfloat16(x: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    return functional.grouped_mm(x.bfloat16(), weight.bfloat16().mT, offs=offsets)
