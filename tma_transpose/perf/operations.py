"""The workloads' operations, each as a torch function and as an nvFuser definition."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import tma_transpose as tt
from tma_transpose.errors import Unsupported
from tma_transpose.ir.recipes import BLOCKS, WHOLE
from tma_transpose.perf import quantize_peers
from tma_transpose.perf.jobs import JOBS, swiglu

Shape = tuple[int, ...]
FP8 = torch.float8_e4m3fn


@dataclass(frozen=True)
class Operation:
    """Both forms take P, which permutes into a contiguous result, and then the inputs."""

    in_torch: Callable[..., Any]
    in_nvfuser: Callable[..., Any] | None  # takes nvFuser's `ops` first
    second_shape: Callable[[Shape, Shape], Shape] | None = None  # from the input's shape and the output's
    casts_to: torch.dtype | None = None
    in_ours: Callable[..., Any] | None = None  # where it is not `in_torch`, fused. It takes only the inputs.
    block: str | None = None  # of its scales
    others: Callable[[Tensor], list[Tensor]] | None = None  # its last inputs, from the first

    def inputs(self, shape: Shape, dims: Shape, dtype: torch.dtype, device: str) -> list[Tensor]:
        inputs = [random_tensor(shape, dtype, device)]
        if self.second_shape:
            second = self.second_shape(shape, tuple(shape[dim] for dim in dims))
            inputs.append(random_tensor(second, torch.float32 if self.casts_to else dtype, device))
        return inputs + (self.others(inputs[0]) if self.others else [])

    def moved_bytes(self, dims: Shape, inputs: Sequence[Tensor]) -> int:
        """A scale that spans a whole axis needs x twice."""
        reads = 2 if self.block and BLOCKS[self.block][1] == WHOLE else 1
        return reads * sum(x.nbytes for x in inputs) + sum(x.nbytes for x in self.function(dims)(*inputs))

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
        return define(self.in_nvfuser, dims, inputs, self.casts_to or inputs[0].dtype)


def define(body: Callable[..., Any], dims: Shape, inputs: Sequence[Tensor], dtype: torch.dtype) -> Any:
    """Symbolic sizes, contiguous inputs and contiguous outputs, as a user of nvFuser would write it."""
    from tma_transpose.nvfuser.native import NVFUSER_DTYPES, nv
    from tma_transpose.runtime.signature import dtype_name

    def declared(element: torch.dtype) -> Any:
        if dtype_name(element) not in NVFUSER_DTYPES:
            raise Unsupported(f"nvFuser has no {dtype_name(element)}")
        return NVFUSER_DTYPES[dtype_name(element)]

    types, result_type = [declared(x.dtype) for x in inputs], declared(dtype)
    with nv.FusionDefinition() as fd:
        tensors = [fd.define_tensor([-1] * x.dim(), True, kind) for x, kind in zip(inputs, types, strict=True)]
        for result in body(fd.ops, lambda x: fd.ops.permute(x, list(dims)), *tensors):
            fd.add_output(fd.ops.stride_order(fd.ops.cast(result, result_type), list(range(len(dims)))[::-1]))
    return fd


def random_tensor(shape: Shape, dtype: torch.dtype, device: str) -> Tensor:
    if device == "meta":
        return torch.empty(shape, dtype=dtype, device=device)
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(shape, dtype=torch.float16 if dtype.itemsize == 1 else dtype, device=device).to(dtype)
    return torch.randint(0, 2 if dtype == torch.bool else 128, shape, dtype=torch.uint8, device=device).to(dtype)


def _stretched(ops: Any, small: Any, like: Any) -> Any:
    return ops.broadcast(small, [axis < like.ndim - small.ndim for axis in range(like.ndim)])


def _gelu(ops: Any, x: Any) -> Any:
    return ops.mul(ops.mul(x, 0.5), ops.add(ops.erf(ops.mul(x, math.sqrt(0.5))), 1.0))


def _quantizing(name: str) -> Operation:
    block = BLOCKS[name] if all(BLOCKS[name]) else name
    return Operation(
        lambda _, x: quantize_peers.in_torch(x, name), None, in_ours=lambda x: tt.quantize(x, block), block=name
    )


def _cast_both(permuted: Any, x: Tensor, scale: Tensor) -> list[Tensor]:
    return [q := (x.float() * scale).clamp(-448, 448).to(FP8), permuted(q)]


OPERATIONS = {
    "copy": Operation(lambda P, x: [P(x)], lambda ops, P, x: [P(x)]),
    "add_relu": Operation(
        lambda P, x, y: [P(torch.relu(x + y))],
        lambda ops, P, x, y: [P(ops.relu(ops.add(x, y)))],
        lambda shape, _: shape,
    ),
    "silu_gate": Operation(
        lambda P, x, z: [P(x * functional.silu(z))],
        lambda ops, P, x, z: [P(ops.mul(x, ops.mul(z, ops.sigmoid(z))))],
        lambda shape, _: shape,
    ),
    "add_other_layout": Operation(
        lambda P, x, y: [P(x) + y],
        lambda ops, P, x, y: [ops.add(P(x), y)],
        lambda _, output: output,
    ),
    "bias": Operation(
        lambda P, x, b: [P(x) + b],
        lambda ops, P, x, b: [ops.add(P(x), _stretched(ops, b, x))],
        lambda _, output: output[-1:],
    ),
    "gelu_position": Operation(
        lambda P, x, p: [P(functional.gelu(x)) + p],
        lambda ops, P, x, p: [ops.add(P(_gelu(ops, x)), _stretched(ops, p, x))],
        lambda _, output: output[1:],
    ),
    "two_outputs": Operation(
        lambda P, x: [P(x.abs()), P(-x)],
        lambda ops, P, x: [P(ops.abs(x)), P(ops.neg(x))],
    ),
    "cast_both": Operation(
        _cast_both,
        lambda ops, P, x, scale: [q := ops.clamp(ops.mul(x, scale), -448.0, 448.0), P(q)],
        lambda *_: (),
        casts_to=FP8,
    ),
    "delayed": Operation(
        lambda P, x, scale, _: [*_cast_both(P, x, scale), x.abs().amax().float()],
        None,
        lambda *_: (),
        casts_to=FP8,
        in_ours=lambda x, scale, amax: [*tt.cast_transpose(x, FP8, scale, amax=amax), amax],
        others=lambda x: [torch.zeros((), device=x.device)],
    ),
    **{f"quantize_{name}": _quantizing(name) for name in BLOCKS},
    "swiglu_1x128": Operation(
        lambda _, x: quantize_peers.in_torch(swiglu(x), "1x128"),
        None,
        in_ours=tt.fuse(lambda x: tt.quantize(swiglu(x), (1, 128)), strict=True),
        block="1x128",
    ),
    **{name: Operation(function, None, others=others) for name, (function, others) in JOBS.items()},
}
