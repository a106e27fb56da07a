"""`explain`: what the scheduler would do, and why. It needs no GPU."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cache, partial
from itertools import islice
from typing import Any

import torch

from tma_transpose.errors import InputMismatch, InvalidParams, SetupError, Unsupported
from tma_transpose.heuristics.candidates import by_price, plans_of
from tma_transpose.ir.problem import Problem
from tma_transpose.kernels import OWN_RENDERER
from tma_transpose.kernels.source import Renderer
from tma_transpose.planner import make_plan
from tma_transpose.planning.gpu import H100, Gpu, gpu_named
from tma_transpose.planning.params import TransposeParams
from tma_transpose.planning.plan import Plan, arena_bytes
from tma_transpose.runtime import launch, nvrtc
from tma_transpose.runtime.binaries import binary_of, has_spills
from tma_transpose.targets import renderer_of, survey
from tma_transpose.validators import bank_conflict_ways, bank_map

SHOWN_CANDIDATES = 4


@dataclass(frozen=True)
class Explanation:
    """Print it for a summary. `reason` is None if a kernel of ours can run. The fields then describe the largest."""

    reason: str | None = None
    plan: Plan | None = field(default=None, repr=False)
    params: TransposeParams | None = None
    bank_conflict_ways: int | None = None
    shared_memory_bytes: int | None = None  # what the buffers take. A launch may ask for more, to cap the blocks.
    shared_memory_waste_bytes: int | None = None  # the padding in nvFuser's own layout, which the plan's replaces
    waste_costs_a_block: bool | None = None
    registers: int | None = None
    local_memory_bytes: int | None = None  # of each thread: spills, and arrays that did not stay in registers
    resident_blocks: int | None = None
    occupancy: float | None = None
    source: str | None = field(default=None, repr=False)
    kernel_name: str | None = None  # as a profile shows it. It ends in "nvfuser" where nvFuser wrote the source.
    # The heuristic's cheapest, each with its price, whose unit is a copy's time.
    candidates: tuple[tuple[TransposeParams, float], ...] = ()
    kernels: tuple["Explanation", ...] = field(default=(), repr=False)  # each that a call launches, in its order
    left_to_pytorch: tuple[str, ...] = ()  # each such call of a function, with its line and the cause

    def bank_map(self) -> str:
        return bank_map(self.plan) if self.plan else str(self)

    def to_json(self) -> str:
        return json.dumps(_facts_of(self), indent=2)

    def __str__(self) -> str:
        if (plan := self.plan) is None:
            others = (cause for cause in self.left_to_pytorch if cause != self.reason)
            return "\n".join([f"not scheduled: {self.reason}", *(f"left to PyTorch {cause}" for cause in others)])
        shared = f"{self.shared_memory_bytes} bytes"
        if plan.shared_bytes != self.shared_memory_bytes:
            shared += f", and {plan.shared_bytes} requested to cap the resident blocks"
        if waste := self.shared_memory_waste_bytes:
            cost = "one resident block" if self.waste_costs_a_block else "no resident block"
            shared += f"; nvFuser's own layout would waste {waste} more, costing {cost}"
        kernels = self.kernels if len(self.kernels) > 1 or self.left_to_pytorch else ()
        title = "largest kernel" if kernels else "if strict=True" if self.left_to_pytorch else "kernel"
        moves = zip(plan.problem.operands, plan.kernel.describe_moves(), strict=True)
        rows = [
            *((f"kernel {n} of {len(kernels)}", _in_short(one)) for n, one in enumerate(kernels, 1)),
            *(("left to PyTorch", cause) for cause in self.left_to_pytorch),
            ("GPU", f"{plan.gpu.name} ({plan.gpu.architecture})"),
            (title, str(self.kernel_name)),
            *(
                ("after", f"{OWN_RENDERER.render(one.kernel, plan.gpu).name}, {one.grid[0]} blocks")
                for one in plan.earlier
            ),
            ("parameters", repr(plan.params)),
            *(("candidate", f"price {price:.3f}: {params!r}") for params, price in self.candidates),
            ("axes", " x ".join(map(str, plan.problem.sizes))),
            *((operand.name, move) for operand, move in moves),
            *(("no tensor map", note) for note in plan.notes),
            ("launch", f"{' x '.join(map(str, plan.grid))} blocks of {plan.kernel.threads} threads"),
            ("shared memory", shared),
            ("bank conflicts", f"{self.bank_conflict_ways}-way" if self.bank_conflict_ways != 1 else "none"),
            ("occupancy", f"{self.resident_blocks} blocks per SM, {self.occupancy:.0%}, {self.registers} registers")
            if self.registers
            else ("occupancy", "not known, since this torch has no NVRTC"),
            *[("local memory", f"{self.local_memory_bytes} bytes for each thread")] * bool(self.local_memory_bytes),
        ]
        return "\n".join(f"{label:15} {text}" for label, text in rows)


def _facts_of(found: Explanation) -> dict[str, Any]:
    facts = {name: value for name, value in vars(found).items() if name != "plan"}
    facts["kernels"] = [_facts_of(kernel) | {"source": None} for kernel in found.kernels]
    if plan := found.plan:
        facts |= {"params": asdict(plan.params), "gpu": plan.gpu.name, "grid": plan.grid, "notes": plan.notes}
        facts |= {"threads": plan.kernel.threads, "moves": plan.kernel.describe_moves()}
        facts["candidates"] = [params.given() | {"price": price} for params, price in found.candidates]
    return facts


def _in_short(kernel: Explanation) -> str:
    assert kernel.plan is not None
    problem = kernel.plan.problem
    sizes, inputs, outputs = " x ".join(map(str, problem.sizes)), len(problem.inputs), len(problem.outputs)
    return f"{kernel.kernel_name}, {sizes}, {inputs} in and {outputs} out, {problem.moved_bytes / 1e6:.3g} MB"


def explain(
    fd_or_fn: Any, inputs: Sequence[Any], params: TransposeParams | None = None, gpu: str | None = None
) -> Explanation:
    """The kernels that a function or a FusionDefinition would get, and why any of it gets none. Print it for a summary.

    A function is called once, on copies of `inputs`, which may be meta tensors.
    `gpu` is "h100", "h200" or "gb200"; by default, the inputs' own, or an H100.

    >>> x = torch.empty(4096, 4096, device="meta")
    >>> found = tt.explain(lambda x: x.T.contiguous(), [x])
    >>> found.params.method, found.bank_conflict_ways
    ('tma', 1)
    """
    given, left = params or getattr(fd_or_fn, "params", None), tuple[str, ...]()

    @cache
    def explained(problem: Problem) -> Explanation:
        renderer = renderer_of(fd_or_fn)
        spills = partial(has_spills, renderer=renderer) if _can_compile() else lambda _: False
        return explain_plan(make_plan(problem, card, given, spills), renderer)

    try:
        card = choose_gpu(gpu, inputs)
        found = survey(fd_or_fn, inputs, lambda analysis: explained(analysis.problem), given)
        left = tuple(found.left_to_pytorch)
        largest, kernels = found.largest[0].problem, tuple(explained(one.problem) for one, _ in found.kernels)
        return replace(explained(largest), candidates=_cheapest(largest, card), kernels=kernels, left_to_pytorch=left)
    except (InvalidParams, InputMismatch):
        raise
    except Unsupported as refusal:
        return Explanation(str(refusal), left_to_pytorch=left)


def choose_gpu(name: str | None, inputs: Sequence[Any]) -> Gpu:
    if name is not None:
        return gpu_named(name)
    device = next((x.device for x in inputs if isinstance(x, torch.Tensor) and x.is_cuda), None)
    return H100 if device is None else launch.gpu_of(device)


def explain_plan(plan: Plan, renderer: Renderer = OWN_RENDERER) -> Explanation:
    source, needed = renderer.render(plan.kernel, plan.gpu), arena_bytes(plan.kernel.buffers)
    found = Explanation(
        plan=plan,
        params=plan.params,
        bank_conflict_ways=bank_conflict_ways(plan),
        shared_memory_bytes=needed,
        shared_memory_waste_bytes=source.nvfuser_padding,
        source=source.standalone,
        kernel_name=source.name,
    )
    if not _can_compile():
        return found
    binary = binary_of(plan.kernel, plan.gpu, renderer)

    def blocks(shared_bytes: int) -> int:
        return plan.gpu.resident_blocks(plan.kernel.threads, max(shared_bytes, plan.shared_bytes), binary.registers)

    return replace(
        found,
        waste_costs_a_block=blocks(needed + source.nvfuser_padding) < blocks(needed),
        registers=binary.registers,
        local_memory_bytes=binary.local_bytes,
        resident_blocks=blocks(needed),
        occupancy=blocks(needed) * plan.kernel.threads / plan.gpu.threads_per_sm,
    )


def _can_compile() -> bool:
    try:
        nvrtc.library()
    except SetupError:
        return False
    return True


def _cheapest(problem: Problem, gpu: Gpu) -> tuple[tuple[TransposeParams, float], ...]:
    ranked = () if problem.recipe else islice(by_price(plans_of(problem, gpu)), SHOWN_CANDIDATES)
    chosen = ((plan.params, price) for price, plan in ranked)
    return tuple(
        (TransposeParams(method=p.method, tile_size1=p.tile_size1, tile_size2=p.tile_size2), price)
        for p, price in chosen
    )
