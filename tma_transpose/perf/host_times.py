"""The calls whose host time `bench --overheads` measures, each beside eager PyTorch's for the same job."""

import random
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count, cycle
from typing import Any

import torch
from torch import Tensor

import tma_transpose as tt
from tma_transpose.ir.recipes import Recipe
from tma_transpose.perf.quantize_peers import FP8
from tma_transpose.pytorch.portable import REMEMBERED_SHAPES
from tma_transpose.pytorch.quantize_in_torch import quantize_in_torch

COLUMNS = 768
LENGTHS = range(512, 512 + REMEMBERED_SHAPES + 128)  # more than are remembered, so that each is new when it comes
Timed = Callable[[], Any]


def _add_relu(x: Tensor, y: Tensor) -> Tensor:
    return torch.relu(x + y).T.contiguous()


def _scaled(x: Tensor, factor: float) -> Tensor:
    return (x * factor).T.contiguous()


def _cast_in_eager(x: Tensor) -> tuple[Tensor, Tensor]:
    return (cast := (x.float() * 2.0).clamp(-448, 448).to(FP8)), cast.T.contiguous()


def _quantize_in_eager(x: Tensor) -> list[Tensor]:
    return quantize_in_torch(x, Recipe("1x128", "float8_e4m3fn"), 1e-12, None, ())


def _taking_turns(function: Callable[..., Any], turns: Iterator[Sequence[Any]]) -> Timed:
    return lambda: function(*next(turns))


def repeated_calls(device: str) -> dict[str, tuple[Timed, Timed]]:
    x, y = torch.randn(2, LENGTHS[0], COLUMNS, dtype=torch.bfloat16, device=device)
    (ours, theirs), leaf = x.new_zeros(2, *x.T.shape), x.clone().requires_grad_()
    scaling, eager_scaling = (
        _taking_turns(function, ((x, number) for number in count(0.5)))
        for function in (tt.fuse(_scaled, strict=True), _scaled)
    )
    return {
        "permute": (lambda: tt.permute(x, (1, 0)), lambda: x.permute((1, 0)).contiguous()),
        "permute with out=": (lambda: tt.permute(x, (1, 0), out=ours), lambda: theirs.copy_(x.permute((1, 0)))),
        "permute with a gradient": (lambda: tt.permute(leaf, (1, 0)), lambda: leaf.permute((1, 0)).contiguous()),
        "fuse": (partial(tt.fuse(_add_relu, strict=True), x, y), partial(_add_relu, x, y)),
        "fuse with a new number": (scaling, eager_scaling),
    }


def _jobs_with(lengths: Sequence[int], device: str) -> dict[str, tuple[Any, ...]]:
    """For each: its arguments at each length, our call, and eager's."""
    whole = torch.randn(max(lengths), COLUMNS, dtype=torch.bfloat16, device=device)
    single = [(whole[:length],) for length in lengths]
    heads = [(x.view(1, -1, COLUMNS // 64, 64),) for (x,) in single]
    return {
        "transpose": (single, tt.transpose, lambda x: x.T.contiguous()),
        "a head split": (heads, lambda x: tt.transpose(x, 1, 2), lambda x: x.transpose(1, 2).contiguous()),
        "cast_transpose": (single, lambda x: tt.cast_transpose(x, FP8, 2.0), _cast_in_eager),
        "quantize": (single, lambda x: tt.quantize(x, (1, 128)), _quantize_in_eager),
        "fuse": ([(x, x.detach()) for (x,) in single], tt.fuse(_add_relu, strict=True), _add_relu),
    }


def first_meetings(device: str, count: int = 500) -> dict[str, list[float]]:
    """The seconds that a new process takes in all for so many lengths up to 4,000, in our call and in eager's."""
    jobs, seconds = _jobs_with(random.Random(0).sample(range(1, 4001), count), device), {}
    del jobs["fuse"]
    for name, (turns, *calls) in jobs.items():
        seconds[name] = [_total_seconds(call, turns) for call in calls]
    return seconds


def _total_seconds(call: Callable[..., Any], turns: Sequence[tuple[Tensor]]) -> float:
    largest = max((x for (x,) in turns), key=Tensor.numel)
    call(torch.cat([largest, largest], -1))  # the imports and the allocator's first requests are no part of it
    start = time.perf_counter()
    for arguments in turns:
        call(*arguments)
    return time.perf_counter() - start


def calls_with_new_lengths(device: str, lengths: range = LENGTHS) -> dict[str, tuple[Timed, Timed]]:
    """Their kernels are compiled here."""
    jobs = _jobs_with(lengths, device)
    for turns, ours, _ in jobs.values():
        for arguments in turns:
            ours(*arguments)
    return {
        f"{name} with a new length": (_taking_turns(ours, cycle(turns)), _taking_turns(eager, cycle(turns)))
        for name, (turns, ours, eager) in jobs.items()
    }
