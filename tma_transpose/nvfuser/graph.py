"""Reads a fusion once into plain data, and refuses what no inputs could make schedulable."""

from dataclasses import dataclass, field

from tma_transpose.errors import Unsupported
from tma_transpose.ir.problem import MAX_OPERANDS, MAX_OPERATIONS
from tma_transpose.nvfuser.formulas import Formula, variables
from tma_transpose.nvfuser.native import NVFUSER_DTYPES, Fusion, TensorView, Val, ir, nv, working_on
from tma_transpose.nvfuser.opcodes import NAMES

DTYPE_NAMES = {int(dtype.value): name for name, dtype in NVFUSER_DTYPES.items()} | {
    int(nv.DataType.Index.value): "int64"
}
REFUSALS = {
    "ReductionOp": "it has a reduction",
    "WelfordOp": "it has a reduction",
    "RNGOp": "it draws random numbers",
    "SliceOp": "it slices a tensor; pass the slice as an input instead",
}


@dataclass(frozen=True)
class Input:
    name: str
    dtype: str
    is_tensor: bool = False
    is_cpu: bool = False
    sizes: tuple[Formula, ...] = ()
    expanded_axes: tuple[int, ...] = ()
    contiguity: tuple[tuple[int, bool], ...] = ()  # (axis, is contiguous), outermost first, without broadcasts


@dataclass(frozen=True)
class Operation:
    kind: str  # "pointwise", "permute", "broadcast", "squeeze", "expand" or "reshape"
    result: str
    dtype: str
    sources: tuple[str, ...]
    op: str = ""  # "cast", or a name in the table of operations
    detail: tuple[Formula, ...] = ()  # dims, a flag for each axis, or sizes
    broadcastable: tuple[tuple[bool, ...], ...] = ()  # for each source, the axes that may stretch from size 1


@dataclass(frozen=True)
class Output:
    name: str
    dtype: str
    overwrites: int | None  # the input that it is written into
    is_returned: bool


@dataclass
class Graph:
    fusion: Fusion  # a private copy
    inputs: list[Input]
    outputs: list[Output]
    operations: list[Operation] = field(default_factory=list)
    constants: dict[str, tuple[complex, str]] = field(default_factory=dict)

    @property
    def shape_scalars(self) -> frozenset[int]:
        """The positions of the scalar inputs that sizes depend on."""
        names = {name for op in self.operations for size in op.detail for name in variables(size)}
        return frozenset(position for position, declared in enumerate(self.inputs) if declared.name in names)


def read_graph(original: Fusion) -> Graph:
    with working_on(original):
        fusion = ir.copy_fusion(original)
    with working_on(fusion):
        inputs, outputs, expressions = fusion.inputs(), fusion.outputs(), ir.exprs(fusion)
        if not any(value.is_tensor() and not ir.is_cpu_scalar(value) for value in inputs):
            raise Unsupported("it has no tensor inputs")
        if not outputs:
            raise Unsupported("it has no outputs")
        if (count := sum(value.is_tensor() for value in (*inputs, *outputs))) > MAX_OPERANDS:
            raise Unsupported(f"it has {count} tensors, and the limit is {MAX_OPERANDS}")
        if len(expressions) > MAX_OPERATIONS:
            raise Unsupported(f"it has {len(expressions)} operations, and the limit is {MAX_OPERATIONS}")
        names = [ir.name(value) for value in inputs]
        graph = Graph(fusion, [*map(_read_input, inputs)], [_read_output(fusion, value, names) for value in outputs])
        for expression in expressions:
            graph.operations.append(_read_operation(expression))
            for source in ir.op_inputs(expression):
                if (number := ir.constant(source)) is not None:
                    graph.constants[ir.name(source)] = number, _dtype(source)
    return graph


def axis_order(axes: list[Val], among: list[Val]) -> list[int] | None:
    """Where each axis stands in another domain. None unless the one is a permutation of the other."""
    order = [place for axis in axes for place, other in enumerate(among) if other is axis]
    return order if len(order) == len(axes) == len(among) else None


def _dtype(value: Val) -> str:
    if ir.dtype(value) not in DTYPE_NAMES:
        raise Unsupported(f"it has a value of type {nv.DataType(ir.dtype(value)).name}")
    return DTYPE_NAMES[ir.dtype(value)]


def _sizes(tensor: TensorView) -> tuple[Formula, ...]:
    return tuple(ir.formula(ir.expanded_extent(axis)) for axis in tensor.get_logical_domain())


def _refuse_mesh(tensor: TensorView) -> None:
    if ir.has_mesh(tensor):
        raise Unsupported("a tensor is sharded over a device mesh")


def _read_input(value: Val) -> Input:
    if not value.is_tensor():
        return Input(ir.name(value), _dtype(value))
    _refuse_mesh(value)
    logical = value.get_logical_domain()
    order = axis_order(ir.allocation(value), logical)
    if order is None:
        raise Unsupported("an input's allocation domain is not a permutation of its axes")
    return Input(
        ir.name(value),
        _dtype(value),
        is_tensor=True,
        is_cpu=ir.is_cpu_scalar(value),
        sizes=_sizes(value),
        expanded_axes=tuple(place for place, axis in enumerate(logical) if ir.is_expanded(axis)),
        contiguity=tuple((a, flag) for a, flag in zip(order, ir.contiguity(value), strict=True) if flag is not None),
    )


def _read_output(fusion: Fusion, value: Val, input_names: list[str]) -> Output:
    if not value.is_tensor() or ir.is_cpu_scalar(value):
        raise Unsupported("an output is a scalar")
    _refuse_mesh(value)
    target = ir.overwritten_input(fusion, value)
    overwrites = None if target is None else input_names.index(ir.name(target))
    return Output(ir.name(value), _dtype(value), overwrites, ir.is_returned(fusion, value))


def _read_operation(expression: Val) -> Operation:
    name, sources, result = ir.op_name(expression), ir.op_inputs(expression), ir.op_outputs(expression)[0]
    code, label = ir.op_type(expression) or (0, "")

    def view(kind: str, detail: tuple[Formula, ...]) -> Operation:
        return Operation(kind, ir.name(result), _dtype(result), (ir.name(sources[0]),), detail=detail)

    if name in NAMES:
        if code not in NAMES[name]:
            raise Unsupported(f"it uses `{label}`")
        domains = (source.get_logical_domain() if source.is_tensor() else () for source in sources)
        stretchy = tuple(tuple(ir.is_broadcast(a) or ir.is_symbolic(a) for a in domain) for domain in domains)
        names = tuple(map(ir.name, sources))
        return Operation("pointwise", ir.name(result), _dtype(result), names, NAMES[name][code], broadcastable=stretchy)
    if name == "LoadStoreOp":
        if label != "Set":
            raise Unsupported("it has a segment_set" if label == "SegmenterSet" else f"it has a copy of type {label}")
        logical = result.get_logical_domain() if result.is_tensor() else []
        has_root = result.is_tensor() and result.has_root()
        return view("permute", tuple(axis_order(logical, result.get_root_domain() if has_root else logical) or ()))
    if name == "BroadcastOp":
        return view("broadcast", tuple(ir.added_axes(expression)))
    if name == "SqueezeOp":
        return view("squeeze", tuple(ir.removed_axes(expression)))
    if name in ("ExpandOp", "ReshapeOp"):
        return view("expand" if name == "ExpandOp" else "reshape", _sizes(result))
    raise Unsupported(REFUSALS.get(name, f"it has a {name}, which is neither pointwise nor a view"))
