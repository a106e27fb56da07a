"""What a call amounts to: a problem, and where its outputs go."""

from collections.abc import Sequence
from dataclasses import dataclass

from tma_transpose.ir.dtypes import CARRIERS
from tma_transpose.ir.expressions import TensorInfo
from tma_transpose.ir.problem import Operand, Problem, copy_problem


@dataclass(frozen=True)
class Result:
    tensor: TensorInfo
    overwrites: int | None = None  # the input that it is written into, in place of a new tensor
    is_returned: bool = True


@dataclass(frozen=True)
class Analysis:
    problem: Problem
    results: tuple[Result, ...]


def amax_result(position: int) -> Result:
    """The cell at this place among the inputs, for a value that `Expressions.problem` measures."""
    return Result(TensorInfo((), (), "float32", 4), overwrites=position, is_returned=False)


def analyze_permute(source: TensorInfo, dims: Sequence[int], itemsize: int, result: Result) -> Analysis:
    """It takes any dtype."""
    strides = tuple(source.strides[dim] for dim in dims)
    load = Operand(False, 0, CARRIERS[itemsize], strides, source.alignment)
    store = Operand(True, 0, CARRIERS[itemsize], result.tensor.strides, result.tensor.alignment)
    return Analysis(copy_problem(result.tensor.sizes, itemsize, load, store), (result,))
