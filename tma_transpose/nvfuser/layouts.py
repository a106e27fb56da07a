"""Asks nvFuser's own pre-segmentation passes which memory order stock `execute` gives each output."""

from collections.abc import Sequence

from tma_transpose.errors import Unsupported
from tma_transpose.ir.expressions import TensorInfo
from tma_transpose.nvfuser.graph import FusionGraph, axis_order
from tma_transpose.nvfuser.native import TensorView, ir, working_on


def output_orders(graph: FusionGraph, arguments: Sequence[TensorInfo | complex]) -> list[list[int] | None]:
    """Outermost axis first. None for an amax, and for an output that takes the layout of what it overwrites."""
    with working_on(graph.fusion):
        fusion = ir.copy_fusion(graph.fusion)
    with working_on(fusion):
        try:
            if graph.is_dynamic:
                ir.concretize(fusion, [(a.sizes, a.strides) if isinstance(a, TensorInfo) else a for a in arguments])
            ir.presegment(fusion)
        except RuntimeError as error:
            raise Unsupported(f"nvFuser cannot lay out its outputs: {str(error).strip().splitlines()[0]}") from error
        pairs = enumerate(zip(graph.outputs, fusion.outputs(), strict=True))
        return [
            _order(place, tensor) if output.overwrites is None and output.amax_shape is None else None
            for place, (output, tensor) in pairs
        ]


def _order(position: int, tensor: TensorView) -> list[int]:
    logical = tensor.get_logical_domain()
    order = axis_order(ir.allocation(tensor), logical)
    if order is None or False in ir.contiguity(tensor) or any(map(ir.is_expanded, logical)):
        raise Unsupported(f"output {position} is a view, or has gaps or repeats like one")
    return order
