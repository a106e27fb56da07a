"""A fusion as plain data. The torch front ends write one, and nvFuser is loaded only to analyse it."""

from dataclasses import dataclass, field
from typing import Any

from tma_transpose.errors import Unsupported
from tma_transpose.ir.analysis import Analysis
from tma_transpose.ir.expressions import TensorInfo


@dataclass
class Recipe:
    """Methods return the new value's number. Scalars are inputs, so that their values never shape a kernel."""

    steps: list[tuple[str, tuple[int, ...], Any]] = field(default_factory=list)  # op, sources, detail
    outputs: list[tuple[int, tuple[int, ...]]] = field(default_factory=list)  # value, strides

    @property
    def key(self) -> tuple[Any, ...]:
        return tuple(self.steps), tuple(self.outputs)

    def apply(self, op: str, *sources: int, detail: Any = None) -> int:
        """`op` is a name in nvFuser's `ops`, and `detail` its last argument."""
        self.steps.append((op, sources, detail))
        return len(self.steps) - 1

    def tensor(self, info: TensorInfo, is_cpu_scalar: bool = False) -> int:
        return self.apply("tensor", detail=(info, is_cpu_scalar))

    def scalar(self, dtype: str) -> int:
        return self.apply("scalar", detail=dtype)

    def cast(self, value: int, dtype: str) -> int:
        return self.apply("cast", value, detail=dtype)

    def broadcast(self, value: int, shape: tuple[int, ...], wider: tuple[int, ...]) -> int:
        return value if shape == wider else self.apply("broadcast_in_dim", value, detail=(wider, len(shape)))

    def output(self, value: int, strides: tuple[int, ...]) -> None:
        self.outputs.append((value, strides))

    def analyze(self) -> Analysis:
        """Its inputs are the tensors and scalars, in the order of their steps."""
        from tma_transpose.nvfuser.fusion_analysis import analyze_fusion
        from tma_transpose.nvfuser.graph import read_graph
        from tma_transpose.nvfuser.native import nv, working_on

        fusion = nv.Fusion()
        values: list[Any] = []
        with working_on(fusion):
            for op, sources, detail in self.steps:
                try:
                    values.append(_define(op, [values[source] for source in sources], detail))
                except (RuntimeError, TypeError) as error:
                    raise Unsupported(f"nvFuser refuses `{op}`: {str(error).strip().splitlines()[0]}") from error
                if not sources:
                    fusion.add_input(values[-1])
            for value, _ in self.outputs:
                fusion.add_output(nv.ops.set(values[value]))
        arguments = [detail[0] if op == "tensor" else True for op, sources, detail in self.steps if not sources]
        return analyze_fusion(read_graph(fusion), arguments, [strides for _, strides in self.outputs])


def _define(op: str, sources: list[Any], detail: Any) -> Any:
    from tma_transpose.nvfuser.native import NVFUSER_DTYPES, nv

    def dtype(name: str) -> Any:
        if name not in NVFUSER_DTYPES:
            raise Unsupported(f"nvFuser has no {name}")
        return NVFUSER_DTYPES[name]

    if op == "tensor":
        info, is_cpu = detail
        if 0 in info.sizes:
            raise Unsupported("a tensor is empty, so there is nothing to launch")
        return nv.define_tensor(list(info.sizes), False, dtype(info.dtype), is_cpu=is_cpu)
    if op == "scalar":
        return nv.define_scalar(None, dtype(detail))
    if op == "cast":
        return nv.ops.cast(*sources, dtype(detail))
    if op == "broadcast_in_dim":
        wider, rank = detail
        return nv.ops.broadcast_in_dim(*sources, list(wider), list(range(len(wider) - rank, len(wider))))
    return getattr(nv.ops, op)(*sources, *([] if detail is None else [list(detail)]))
