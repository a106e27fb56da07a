"""The three products of a layer of experts, from `torch._scaled_grouped_mm`.

Tokens are sorted by expert, and `offsets` has each expert's end row. The host never reads it.
"""

from itertools import pairwise

import torch
from torch import Tensor

import tma_transpose as tt

device = "cuda" if torch.cuda.is_available() else "cpu"
counts, inputs, outputs = [208, 0, 48, 512], 256, 384  # the GEMM wants multiples of 16
offsets = torch.tensor(counts, device=device).cumsum(0, dtype=torch.int32)
groups = [slice(*ends) for ends in pairwise([0, *offsets.tolist()])]  # for the checks alone


def grouped(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor) -> Tensor:
    """`a @ b.mT` for each expert. Only views are taken."""
    if a.is_cuda:
        b_scale = b_scale.squeeze(-1) if b.dim() == 3 else b_scale.flatten()
        return torch._scaled_grouped_mm(a, b.mT, a_scale.flatten(), b_scale, offsets, out_dtype=torch.bfloat16)
    if b.dim() == 3:  # a CPU has no such GEMM
        return by_tokens(a.float() * a_scale, b.float() * b_scale)
    return over_tokens(a.float(), b.float()) * a_scale * b_scale.mT


def by_tokens(a: Tensor, b: Tensor) -> Tensor:
    return torch.cat([a[group].float() @ matrix.float().T for group, matrix in zip(groups, b, strict=True)])


def over_tokens(a: Tensor, b: Tensor) -> Tensor:
    return torch.stack([a[:, group].float() @ b[:, group].float().T for group in groups])


x, gradient = (torch.randn(sum(counts), size, dtype=torch.bfloat16, device=device) for size in (inputs, outputs))
x[groups[2]] *= 1000  # which must not cost the other experts their precision
weights = torch.randn(len(counts), outputs, inputs, dtype=torch.bfloat16, device=device)

x8, g8 = tt.quantize(x, "row", offsets=offsets), tt.quantize(gradient, "row", offsets=offsets)
w8 = tt.quantize(weights, "row")
output = grouped(x8.data, x8.scale, w8.data, w8.scale)
of_x = grouped(g8.data, g8.scale, w8.data_t, w8.scale_t)
of_weights = grouped(g8.data_t, g8.scale_t, x8.data_t, x8.scale_t)

used = [expert for expert, count in enumerate(counts) if count]
for name, found, exact in (
    ("output", output, by_tokens(x, weights)),
    ("gradient of x", of_x, by_tokens(gradient, weights.mT)),
    ("gradient of the weights", of_weights[used], over_tokens(gradient.T, x.T)[used]),
):
    print(f"{name}: relative error {((found - exact).norm(dim=-1) / exact.norm(dim=-1)).max():.3f} in the worst row")
