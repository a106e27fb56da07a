"""Reads a fusion once into plain data, and refuses what no inputs could make schedulable."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import compress

from tma_transpose.errors import Unsupported
from tma_transpose.ir.problem import MAX_OPERANDS, MAX_OPERATIONS
from tma_transpose.nvfuser.amax import measured_by
from tma_transpose.nvfuser.formulas import Formula, variables
from tma_transpose.nvfuser.native import NVFUSER_DTYPES, Fusion, TensorView, Val, ir, nv, working_on
from tma_transpose.nvfuser.opcodes import NAMES

DTYPE_NAMES = {int(dtype.value): name for name, dtype in NVFUSER_DTYPES.items()} | {
    int(nv.DataType.Index.value): "int64"
}
REFUSALS = {
    "ReductionOp": "it has a reduction other than an output of max(abs(x)), over every axis of 16- or 32-bit floats",
    "WelfordOp": "it has a reduction",
    "RNGOp": "it draws random numbers",
}
COPIES = ("Set", "SegmenterSet")  # the second only tells stock nvFuser where to cut its kernels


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
class FusionOp:
    kind: str  # "pointwise", "permute", "broadcast", "squeeze", "expand", "reshape", "slice", "pad" or "cat"
    result: str
    dtype: str
    sources: tuple[str, ...]
    op: str = ""  # "cast", or a name in the table of operations
    detail: tuple[Formula, ...] = ()  # dims; a flag for each axis; sizes; or each tensor's pads, two to an axis
    broadcastable: tuple[tuple[bool, ...], ...] = ()  # for each source, the axes that may stretch from size 1


@dataclass(frozen=True)
class Output:
    name: str
    dtype: str
    overwrites: int | None  # the input that it is written into
    is_returned: bool
    amax_shape: tuple[int, ...] | None = None  # where the output is the largest element of `name`


@dataclass
class FusionGraph:
    fusion: Fusion  # a private copy
    inputs: list[Input]
    outputs: list[Output]
    is_dynamic: bool  # what some move amounts to is known only from the sizes
    operations: list[FusionOp] = field(default_factory=list)
    constants: dict[str, tuple[complex, str]] = field(default_factory=dict)

    @property
    def shape_scalars(self) -> frozenset[int]:
        """The positions of the scalar inputs that sizes depend on."""
        names = variables(size for op in self.operations for size in op.detail)
        return frozenset(position for position, declared in enumerate(self.inputs) if declared.name in names)


def read_graph(original: Fusion) -> FusionGraph:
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
        names = [ir.name(value) for value in inputs]
        results = [_read_output(fusion, value, names) for value in outputs]
        graph = FusionGraph(fusion, [*map(_read_input, inputs)], results, ir.is_dynamic(fusion))
        needed = {output.name for output in graph.outputs}  # the arithmetic of sizes is left to the formulas
        for expression in reversed(expressions):
            if needed.isdisjoint(map(ir.name, ir.op_outputs(expression))):
                continue
            graph.operations.append(operation := _read_operation(expression))
            needed.update(operation.sources)
            for source in ir.op_inputs(expression):
                if (number := ir.constant(source)) is not None and ir.name(source) in operation.sources:
                    graph.constants[ir.name(source)] = number, _dtype(source)
        graph.operations.reverse()
        if len(graph.operations) > MAX_OPERATIONS:
            raise Unsupported(f"it has {len(graph.operations)} operations, and the limit is {MAX_OPERATIONS}")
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
    axes = (axis for axis in tensor.get_logical_domain() if not axis.is_reduction())
    return tuple(ir.formula(ir.expanded_extent(axis)) for axis in axes)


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
    sizes = _sizes(value)
    if target is None and all(size == 1 for size in sizes) and (measured := measured_by(value)) is not None:
        return Output(ir.name(measured), _dtype(value), None, True, sizes)
    return Output(ir.name(value), _dtype(value), overwrites, ir.is_returned(fusion, value))


def _read_operation(expression: Val) -> FusionOp:
    name, sources, result = ir.op_name(expression), ir.op_inputs(expression), ir.op_outputs(expression)[0]
    code, label = ir.op_type(expression) or (0, "")

    def view(kind: str, detail: Iterable[Formula], moved: Sequence[Val] = sources[:1]) -> FusionOp:
        return FusionOp(kind, ir.name(result), _dtype(result), tuple(map(ir.name, moved)), detail=tuple(detail))

    if name in NAMES:
        if code not in NAMES[name]:
            raise Unsupported(f"it uses `{label}`")
        domains = (source.get_logical_domain() if source.is_tensor() else () for source in sources)
        stretchy = tuple(tuple(ir.is_broadcast(a) or ir.is_symbolic(a) for a in domain) for domain in domains)
        names = tuple(map(ir.name, sources))
        return FusionOp("pointwise", ir.name(result), _dtype(result), names, NAMES[name][code], broadcastable=stretchy)
    if name == "LoadStoreOp":
        if label not in COPIES:
            raise Unsupported(f"it has a copy of type {label}")
        logical = result.get_logical_domain() if result.is_tensor() else []
        has_root = result.is_tensor() and result.has_root()
        return view("permute", axis_order(logical, result.get_root_domain() if has_root else logical) or ())
    if name == "BroadcastOp":
        return view("broadcast", ir.added_axes(expression))
    if name == "SqueezeOp":
        axes, removed = sources[0].get_logical_domain(), ir.removed_axes(expression)
        if any(map(ir.is_expanded, compress(axes, removed))):
            raise Unsupported("it squeezes or reduces an expanded axis")
        return view("squeeze", removed)
    if name in ("ExpandOp", "ReshapeOp"):
        return view("expand" if name == "ExpandOp" else "reshape", _sizes(result))
    if name == "SliceOp":
        bounds = zip(map(ir.formula, sources[1::3]), map(ir.formula, sources[2::3]), _sizes(sources[0]), strict=True)
        return view("slice", (pad for start, stop, size in bounds for pad in (["neg", start], ["sub", stop, size])))
    if name == "PadOp":
        return view("pad", map(ir.formula, sources[2:]), sources[:2])
    if name == "CatOp":  # its inputs are the parts, each padded to the whole
        pads = [ir.op_inputs(source.definition()) for source in sources]
        return view("cat", (ir.formula(width) for pad in pads for width in pad[2:]), [pad[0] for pad in pads])
    raise Unsupported(REFUSALS.get(name, f"it has a {name}, which is neither pointwise nor a rearrangement"))
