"""`bench --training`: the forward and backward pass of a Llama block and of a layer of experts, in fp8 and without."""

import importlib.util
import random
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import Tensor, nn

import tma_transpose as tt
from tma_transpose.perf.training_layers import Experts, LlamaBlock, in_bfloat16

BFLOAT16, TORCHAO = "bfloat16", {"torchao tensor": "tensorwise", "torchao row": "rowwise"}
ROUNDS, STEPS_IN_A_ROW = 5, 12


class Sizes(NamedTuple):
    batch: int = 2
    length: int = 4096
    width: int = 4096
    hidden: int = 14336
    expert_hidden: int = 1536
    experts: int = 16
    chosen: int = 4


class Case(NamedTuple):
    layer: str  # "Llama block" or "experts"
    mode: str  # "compiled" or "eager"
    candidate: str  # bfloat16, a recipe of ours, or one of torchao's


def cases() -> list[Case]:
    own, theirs = [BFLOAT16, "tensor", "row", "block"], TORCHAO if importlib.util.find_spec("torchao") else ()
    return [
        *(Case("Llama block", "compiled", one) for one in (*own, *theirs)),
        *(Case("Llama block", "eager", one) for one in own),
        *(Case("experts", "compiled", one) for one in (BFLOAT16, "row")),
    ]


def layer_of(case: Case, sizes: Sizes, device: str) -> nn.Module:
    """All candidates start from the same weights."""
    torch.manual_seed(0)
    with torch.device(device):
        if case.layer == "experts":
            product = in_bfloat16 if case.candidate == BFLOAT16 else tt.fp8.grouped_linear
            return Experts(sizes.width, sizes.expert_hidden, sizes.experts, sizes.chosen, product).bfloat16()
        layer = LlamaBlock(sizes.width, sizes.hidden, sizes.length).bfloat16()
    if case.candidate in TORCHAO:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        convert_to_float8_training(layer, config=Float8LinearConfig.from_recipe_name(TORCHAO[case.candidate]))
    elif case.candidate != BFLOAT16:
        tt.fp8.convert(layer, case.candidate)
    return layer


def step_of(case: Case, sizes: Sizes, device: str = "cuda") -> Callable[..., tuple[Tensor, ...]]:
    """It gives the gradients, and calls `between` after the forward pass."""
    layer = layer_of(case, sizes, device)
    x, gradient = torch.randn(2, sizes.batch, sizes.length, sizes.width, dtype=torch.bfloat16, device=device)
    forward: Any = torch.compile(layer, fullgraph=True, dynamic=False) if case.mode == "compiled" else layer

    def step(between: Callable[[], None] = lambda: None) -> tuple[Tensor, ...]:
        y = forward(x.requires_grad_())
        between()
        return torch.autograd.grad(y, (x, *layer.parameters()), gradient)

    return step


def measure_training() -> pd.DataFrame:
    """The candidates take turns, in changing order. The error is that of the worst gradient, against bfloat16's."""
    steps, rows, exact = {}, {}, dict[str, tuple[Tensor, ...]]()
    for case in cases():
        try:
            steps[case] = step_of(case, Sizes())
            found = steps[case]()
        except tt.SetupError as refusal:
            print(f"Left out: {refusal}")
            steps.pop(case, None)
            continue
        pairs = zip(found, exact.setdefault(case.layer, found), strict=True)
        error = max(float((ours.float() - wanted).norm() / wanted.float().norm()) for ours, wanted in pairs)
        rows[case] = {
            "layer": case.layer,
            "mode": case.mode,
            "candidate": case.candidate,
            "error, %": 100 * error,
            "held after forward, MB": _held_bytes(steps[case]) / 1e6,
        }
    times: dict[Case, list[tuple[float, float]]] = {case: [] for case in steps}
    for seed in range(ROUNDS):
        for case in random.Random(seed).sample(list(steps), len(steps)):
            times[case].append(_milliseconds(steps[case]))
    on_gpu, on_host = zip(*(map(statistics.median, zip(*own, strict=True)) for own in times.values()), strict=True)
    table = pd.DataFrame(rows.values()).assign(**{"host, ms": on_host}, ms=on_gpu)
    speeds = table.groupby(["layer", "mode"])["ms"].transform("first") / table["ms"]
    return table.assign(ms=table["ms"].map("{:.2f}".format), **{"over bfloat16": speeds.map("{:.2f}".format)})


def _held_bytes(step: Callable[..., Any]) -> int:
    allocated = [torch.cuda.memory_allocated()]
    step(lambda: allocated.append(torch.cuda.memory_allocated()))
    return allocated[1] - allocated[0]


def _milliseconds(step: Callable[[], Any]) -> tuple[float, float]:
    """On the GPU, and on the host. The first steps let the host run ahead, and the clock settle at its power limit."""
    start, end = torch.cuda.Event(True), torch.cuda.Event(True)
    before = time.perf_counter()
    step()
    on_host = time.perf_counter() - before
    for _ in range(STEPS_IN_A_ROW):
        step()
    start.record()
    for _ in range(STEPS_IN_A_ROW):
        step()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end) / STEPS_IN_A_ROW), 1e3 * on_host
