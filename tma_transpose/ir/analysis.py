"""What a call amounts to: a problem, and where its outputs go."""

from collections.abc import Sequence
from dataclasses import dataclass

from tma_transpose.errors import Unsupported
from tma_transpose.ir.dtypes import CARRIERS
from tma_transpose.ir.expressions import TensorInfo
from tma_transpose.ir.problem import MAX_OPERANDS, Operand, Problem, copy_problem


@dataclass(frozen=True)
class Result:
    tensor: TensorInfo
    overwrites: int | None = None  # the input that it is written into, in place of a new tensor
    is_returned: bool = True
    amax_dtype: str | None = None  # of an amax, as the caller gets it. The kernel raises a float32.


@dataclass(frozen=True)
class Analysis:
    problem: Problem
    results: tuple[Result, ...]
    order: tuple[int, ...] = ()  # the results' places as the caller gets them, where that may differ
    arguments: tuple[object, ...] = ()  # what to pass at each position, where the caller's inputs are not those

    def __post_init__(self) -> None:
        if (count := len(self.problem.operands)) > MAX_OPERANDS:
            raise Unsupported(f"it has {count} tensors, or different views of them, and the limit is {MAX_OPERANDS}")


def amax_result(position: int) -> Result:
    """The cell at this place among the inputs, for a value that `Expressions.problem` measures."""
    return Result(TensorInfo((), (), "float32", 4), overwrites=position, is_returned=False, amax_dtype="float32")


def analyze_permute(source: TensorInfo, dims: Sequence[int], itemsize: int, result: Result) -> Analysis:
    """It takes any dtype."""
    strides = tuple(source.strides[dim] for dim in dims)
    load = Operand(False, 0, CARRIERS[itemsize], strides, source.alignment)
    store = Operand(True, 0, CARRIERS[itemsize], result.tensor.strides, result.tensor.alignment)
    return Analysis(copy_problem(result.tensor.sizes, itemsize, load, store), (result,))
