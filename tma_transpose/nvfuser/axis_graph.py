"""Reads a scheduled fusion's axes into the plain data that the broadcast validator takes."""

import contextlib
from collections.abc import Sequence
from typing import Any

from tma_transpose.errors import Unsupported
from tma_transpose.nvfuser.formulas import evaluate
from tma_transpose.nvfuser.native import Fusion, Val, ir, working_on
from tma_transpose.validators.broadcast_interference import Axis, AxisGraph, TmaCopy, Transform


def axis_graph(fusion: Fusion, inputs: Sequence[Any] = ()) -> AxisGraph:
    fusion = getattr(fusion, "fusion", fusion)
    with working_on(fusion):
        sizes = {
            formula[1]: size
            for declared, tensor in zip(fusion.inputs(), inputs, strict=False)
            if declared.is_tensor()
            for axis, size in zip(declared.get_logical_domain(), tensor.shape, strict=True)
            if isinstance(formula := ir.formula(axis.extent()), list)
        }
        axes, transforms = {}, {}
        loops = {ir.name(a): loop for loop, members in enumerate(ir.mapped_groups(fusion, True)) for a in members}
        for group, members in enumerate(ir.mapped_groups(fusion, permissive=False)):
            for axis in members:
                axes[ir.name(axis)] = Axis(group, loops[ir.name(axis)], ir.is_broadcast(axis), _extent(axis, sizes))
                if (made := axis.definition()) is not None:
                    outputs = _names(ir.op_outputs(made))
                    transforms[outputs] = Transform(ir.op_name(made), _names(ir.op_inputs(made)), outputs)
        copies = [
            TmaCopy(ir.name(tensor), _names(tensor.get_logical_domain()), box)
            for expression in ir.exprs(fusion)
            if (tensor := expression.output(0)).is_tensor()
            and (box := _names([axis for axis in tensor.get_loop_domain() if ir.is_bulk(axis)]))
        ]
    return AxisGraph(axes, tuple(transforms.values()), tuple(copies))


def _names(axes: list[Val]) -> tuple[str, ...]:
    return tuple(map(ir.name, axes))


def _extent(axis: Val, sizes: dict[str, int]) -> int | None:
    with contextlib.suppress(Unsupported):
        return int(evaluate(ir.formula(axis.extent()), sizes))
    return None
