"""The choices of the kernel that quantizes. Its recipes fix its tile."""

from tma_transpose.errors import InvalidParams
from tma_transpose.ir.problem import Problem
from tma_transpose.planning.params import TransposeParams

FIELDS = ("method", "tile_order", "resident_blocks")


def choose_blocks(problem: Problem, params: TransposeParams) -> TransposeParams:
    idle = [
        f"{name}={value!r}"
        for name, value in params.given().items()
        if name not in FIELDS or (name == "method" and value != "blocks")
    ]
    if idle:
        raise InvalidParams(
            f"`quantize` has one kernel, method='blocks', with no use for {', '.join(idle)}. "
            "It takes tile_order and resident_blocks."
        )
    held = sum(o.itemsize for o in problem.operands if o.role == "values" and all(o.strides[-2:]))
    return params.filled(method="blocks", tile_order="input", resident_blocks=4 if held <= 2 else 2)
