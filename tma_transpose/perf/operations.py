"""The workloads' operations: each one's torch function, its inputs, and the bytes that it moves."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import tma_transpose as tt
from tma_transpose.errors import Unsupported
from tma_transpose.ir.recipes import BLOCKS, WHOLE, spelling_of
from tma_transpose.perf.cast_jobs import CAST_JOBS, CastJob
from tma_transpose.perf.drawn_jobs import is_drawn, job_of
from tma_transpose.perf.fusions import FUSIONS, Body, define
from tma_transpose.perf.jobs import JOBS, swiglu
from tma_transpose.perf.quantize_peers import FP8, in_torch, one_layout
from tma_transpose.perf.window_jobs import WINDOW_JOBS

Shape = tuple[int, ...]


@dataclass(frozen=True)
class WorkloadOp:
    in_torch: Callable[..., Any]  # takes P, which permutes into a contiguous result, and then the inputs
    in_nvfuser: Body | None = None
    second_shape: Callable[[Shape, Shape], Shape] | None = None  # from the input's shape and the output's
    casts_to: torch.dtype | None = None
    in_ours: Callable[..., Any] | None = None  # where it is not `in_torch`, fused. It takes only the inputs.
    block: str | None = None  # of its scales
    others: Callable[[Tensor], list[Tensor]] | None = None  # its last inputs, from the first
    reads: float = 1  # how often it has to read its inputs
    ends_in_segment_set: bool = False  # which then makes its outputs contiguous, in place of a `stride_order`

    def inputs(self, shape: Shape, dims: Shape, dtype: torch.dtype, device: str) -> list[Tensor]:
        inputs = [random_tensor(shape, dtype, device)]
        if self.second_shape:
            second = self.second_shape(shape, tuple(shape[dim] for dim in dims))
            inputs.append(random_tensor(second, torch.float32 if self.casts_to else dtype, device))
        return inputs + (self.others(inputs[0]) if self.others else [])

    def moved_bytes(self, dims: Shape, inputs: Sequence[Tensor]) -> int:
        return int(self.reads * sum(x.nbytes for x in inputs)) + sum(x.nbytes for x in self.function(dims)(*inputs))

    def ours(self, dims: Shape) -> Callable[..., Any]:
        """What `explain` and `fuse` take."""
        return self.in_ours or self.function(dims)

    def function(self, dims: Shape) -> Callable[..., list[Tensor]]:
        def run(*inputs: Tensor) -> list[Tensor]:
            return list(self.in_torch(lambda x: x.permute(dims).contiguous(), *inputs))

        return run

    def definition(self, dims: Shape, inputs: Sequence[Tensor]) -> Any:
        if self.in_nvfuser is None:
            raise Unsupported("it is not written for nvFuser")
        return define(self.in_nvfuser, dims, inputs, self.casts_to or inputs[0].dtype, self.ends_in_segment_set)


def random_tensor(shape: Shape, dtype: torch.dtype, device: str) -> Tensor:
    if device == "meta":
        return torch.empty(shape, dtype=dtype, device=device)
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(shape, dtype=torch.float16 if dtype.itemsize == 1 else dtype, device=device).to(dtype)
    return torch.randint(0, 2 if dtype == torch.bool else 128, shape, dtype=torch.uint8, device=device).to(dtype)


def _quantizing(name: str) -> WorkloadOp:
    block = spelling_of(name)
    return WorkloadOp(
        lambda _, x: in_torch(x, name),
        in_ours=lambda x: tt.quantize(x, block),
        block=name,
        reads=2 if BLOCKS[name][1] == WHOLE else 1,  # a scale that spans a whole axis
    )


def _casting(job: CastJob) -> WorkloadOp:
    function, others, block, layouts = job[:4]
    if block is None:
        return WorkloadOp(lambda _, *xs: [job.in_torch(*xs)], in_ours=lambda *xs: [function(*xs)], others=others)

    def theirs(_: Any, *inputs: Tensor) -> Sequence[Tensor]:
        x = job.in_torch(*inputs)
        return in_torch(x, block) if layouts == "both" else one_layout(x if layouts == "plain" else x.mT, block)

    def ours(*inputs: Tensor) -> list[Tensor]:
        return [x for x in tt.quantize(function(*inputs), spelling_of(block), layouts=layouts) if x is not None]

    return WorkloadOp(theirs, in_ours=tt.fuse(ours, strict=True), block=block, others=others)


def _others_of(shapes: Callable[[Tensor], list[Any]]) -> Callable[[Tensor], list[Tensor]]:
    def others(x: Tensor) -> list[Tensor]:
        typed = ((one[:-1], one[-1]) if isinstance(one[-1], torch.dtype) else (one, x.dtype) for one in shapes(x))
        return [random_tensor(tuple(shape), dtype, x.device.type) for shape, dtype in typed]

    return others


def _permuting_by_itself(function: Callable[..., Tensor], shapes: Callable[[Tensor], list[Any]]) -> WorkloadOp:
    return WorkloadOp(lambda _, *inputs: [function(*inputs)], others=_others_of(shapes))


def _same(shape: Shape, _: Shape) -> Shape:
    return shape


def _cast_both(permuted: Any, x: Tensor, scale: Tensor) -> list[Tensor]:
    return [q := (x.float() * scale).clamp(-448, 448).to(FP8), permuted(q)]


_IN_TORCH = {
    "copy": WorkloadOp(lambda P, x: [P(x)]),
    "add_relu": WorkloadOp(lambda P, x, y: [P(torch.relu(x + y))], second_shape=_same),
    "silu_gate": WorkloadOp(lambda P, x, z: [P(x * functional.silu(z))], second_shape=_same),
    "add_other_layout": WorkloadOp(lambda P, x, y: [P(x) + y], second_shape=lambda _, output: output),
    "bias": WorkloadOp(lambda P, x, b: [P(x) + b], second_shape=lambda _, output: output[-1:]),
    "gelu_position": WorkloadOp(lambda P, x, p: [P(functional.gelu(x)) + p], second_shape=lambda _, output: output[1:]),
    "two_outputs": WorkloadOp(lambda P, x: [P(x.abs()), P(-x)]),
    "cast_both": WorkloadOp(_cast_both, second_shape=lambda *_: (), casts_to=FP8),
    "delayed": WorkloadOp(
        lambda P, x, scale, _: [*_cast_both(P, x, scale), x.abs().amax().float()],
        second_shape=lambda *_: (),
        casts_to=FP8,
        in_ours=lambda x, scale, amax: [*tt.cast_transpose(x, FP8, scale, amax=amax), amax],
        others=lambda x: [torch.zeros((), device=x.device)],
    ),
    **{f"quantize_{name}": _quantizing(name) for name in BLOCKS},
    "swiglu_1x128": WorkloadOp(
        lambda _, x: in_torch(swiglu(x), "1x128"),
        in_ours=tt.fuse(lambda x: tt.quantize(swiglu(x), (1, 128)), strict=True),
        block="1x128",
    ),
    **{name: WorkloadOp(function, others=others) for name, (function, others) in JOBS.items()},
    **{name: _permuting_by_itself(*job) for name, job in WINDOW_JOBS.items()},
    **{name: _casting(job) for name, job in CAST_JOBS.items()},
    "segmented_relu": WorkloadOp(lambda P, x: [P(x.relu())], ends_in_segment_set=True),
    "segmented_add_relu": WorkloadOp(
        lambda P, x, y: [P(torch.relu(x + y))], second_shape=_same, ends_in_segment_set=True
    ),
    "segment_between": WorkloadOp(lambda P, x: [P(-x)]),
    "second_half": WorkloadOp(lambda P, x: [P(x[..., x.shape[-1] // 2 :])], reads=0.5),
    "join": WorkloadOp(lambda P, x, y: [P(torch.cat([x, y]))], second_shape=_same),
    "uneven_join": WorkloadOp(
        lambda P, x, y: [P(torch.cat([x, y]))], second_shape=lambda shape, _: (shape[0] // 4 + 1, *shape[1:])
    ),
    "pad_by_one": WorkloadOp(lambda P, x: [P(functional.pad(x, (1, 1, 1, 1)))]),
    "reshape": WorkloadOp(lambda P, x: [P(x.reshape(x.shape[::-1]))]),
}
OPERATIONS = {name: replace(op, in_nvfuser=FUSIONS.get(name)) for name, op in _IN_TORCH.items()}


def operation_of(op: str) -> WorkloadOp:
    if not is_drawn(op):
        return OPERATIONS[op]
    function, shapes = job_of(op)
    return WorkloadOp(function, others=_others_of(shapes))
