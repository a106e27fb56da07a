"""A loop over experts whose token counts change at every step, each cast to fp8 in both layouts.

With a GPU it times each step beside eager PyTorch.
"""

import time
from collections.abc import Callable

import torch
from torch import Tensor

import tma_transpose as tt

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
EXPERTS, HIDDEN = (64, 4096) if DEVICE == "cuda" else (4, 32)
COUNTS = range(256, 2305) if DEVICE == "cuda" else range(8, 40)
FP8, SCALE = torch.float8_e4m3fn, 16.0
Cast = Callable[[Tensor], tuple[Tensor, Tensor]]


def ours(x: Tensor) -> tuple[Tensor, Tensor]:
    return tt.cast_transpose(x, FP8, SCALE)


def eager(x: Tensor) -> tuple[Tensor, Tensor]:
    cast = (x.float() * SCALE).clamp(-448, 448).to(FP8)
    return cast, cast.T.contiguous()


def step(cast: Cast, groups: tuple[Tensor, ...]) -> tuple[list[Tensor], float]:
    """Every expert's results, and the milliseconds that they took."""
    wait = torch.cuda.synchronize if DEVICE == "cuda" else torch.cpu.synchronize
    wait()
    start = time.perf_counter()
    results = [result for group in groups for result in cast(group)]
    wait()
    return results, (time.perf_counter() - start) * 1e3


tokens = torch.randn(EXPERTS * COUNTS[-1], HIDDEN, dtype=torch.bfloat16, device=DEVICE)
tt.compile_ahead(ours, [tokens], COUNTS)
for number in range(1, 6):
    counts = torch.randint(COUNTS.start, COUNTS.stop, (EXPERTS,)).tolist()
    groups = tokens[: sum(counts)].split(counts)
    (found, our_time), (expected, eager_time) = step(ours, groups), step(eager, groups)
    assert all(torch.equal(a.view(torch.uint8), b.view(torch.uint8)) for a, b in zip(found, expected, strict=True))
    timing = f", in {our_time:.2f} ms against eager's {eager_time:.2f}" if DEVICE == "cuda" else ""
    print(f"step {number}: the same bits for {sum(counts)} tokens{timing}")
