"""Runs ATen's operations on stand-ins. Nothing is computed: each result learns its layout and its value's node."""

import contextlib
import operator
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tma_transpose.errors import NoKernels, Unsupported
from tma_transpose.ir.problem import alignment_of, dense_strides, span
from tma_transpose.ir.recipes import Recipe
from tma_transpose.pytorch.fusing.recording.indexing import INDEXING, gathered, index_of_rows
from tma_transpose.pytorch.fusing.recording.makers import Constant, is_maker, made, on_device
from tma_transpose.pytorch.fusing.recording.miniatures import layout_of
from tma_transpose.pytorch.fusing.recording.moves import MOVES
from tma_transpose.pytorch.fusing.recording.nodes import Memory, Node, Origin, Place, TorchCall, place_of
from tma_transpose.pytorch.fusing.recording.numbers import check_numbers
from tma_transpose.pytorch.fusing.recording.pointwise import CONDITIONS, DIVISIONS, operand_dtype
from tma_transpose.pytorch.fusing.recording.stand_ins import StandIn, Storage, moved
from tma_transpose.pytorch.fusing.recording.symbolic import meta
from tma_transpose.pytorch.fusing.recording.symbolic_ops import on_meta, viewed
from tma_transpose.pytorch.fusing.recording.translation import POINTWISE
from tma_transpose.pytorch.fusing.recording.trees import leaves, mapped
from tma_transpose.runtime.dispatcher_private import dispatching_to, is_mutating, out_of_place, whole_dispatcher
from tma_transpose.runtime.signature import has_memory


class Recorder:
    """PyTorch gets what cannot be fused, if that makes a constant or with `takes_anything`. Else it is refused."""

    def __init__(self, takes_device: Callable[[torch.device], bool], takes_anything: bool = False) -> None:
        self.takes_device, self._takes_anything = takes_device, takes_anything
        self.amaxes: list[tuple[Origin, Node]] = []  # each cell, and what it is raised to the largest of

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with whole_dispatcher(), dispatching_to(self):
            yield

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = mapped(Tensor, _as_stand_in, (args, kwargs or {}))
        name = name_of(op)
        if name == "lift_fresh":
            return args[0]
        if name == "_conj" and isinstance(args[0], complex):  # in the gradient of a product with a number
            return made("scalar_tensor", [args[0].conjugate()], dtype=torch.complex128)
        if op.is_view:
            with dispatching_to(self):  # one such as `movedim` or `chunk` is made of others, which take symbols
                found = op.decompose(*args, **kwargs)
            return _view(op, args, kwargs) if found is NotImplemented else found
        if name == "copy_":
            _refuse_overlap(*args[:2])
            return self._copy(*args[:2])
        if op.namespace == "tma_transpose" and not args[0].numel():
            raise NoKernels("its tensor is empty")
        if name == "tma_transpose::quantize":
            return _quantize(*args)
        if name == "tma_transpose::cast_transpose_out" and args[3] is not None:
            self._raise_amax(args[3], args[0])
        if is_maker(name) and not is_mutating(op):
            return made(name, list(args), **kwargs)
        if name in MOVES and "out" not in kwargs:
            with dispatching_to(self):
                return MOVES[name](*args, **kwargs)
        if name in INDEXING and not kwargs and (index := index_of_rows(name, *args)) is not None:
            with dispatching_to(self):
                return gathered(name, args[0], index)
        if is_mutating(op):
            return self._in_place(op, args, kwargs)
        if name in POINTWISE and op is not torch.ops.aten.round.decimals:
            device = _device_of(args, kwargs)
            if self.takes_device(device) or not any(x.dim() for x in leaves(Tensor, (args, kwargs))):
                return _compute(op, args, kwargs, device)
        return self._leave_to_pytorch(op, args, kwargs)

    def _copy(self, target: StandIn, source: Any) -> StandIn:
        if not isinstance(source, Tensor):
            source = made("scalar_tensor", [source], dtype=target.dtype)
        if source.device != target.device and (source.dim() or not source.is_cpu):
            if not source.home.is_constant:
                raise Unsupported("it moves a tensor between devices")
            source = self._leave_to_pytorch(Tensor.to, (source,), {"device": target.device})
        value, shape = source.read(target.numel()), tuple(target.shape)
        if value.shape != shape:
            dense = meta(value.shape, dense_strides(value.shape), value.dtype)
            value = moved(value, Place(shape, viewed(torch.ops.aten.expand.default, dense, shape).stride()))
        if value.name == "fill":
            value = replace(value, device=target.device)
        if (value.dtype, value.device) != (target.dtype, target.device):
            value = Node("cast", shape, target.dtype, target.device, (value,))
        target.write(value)
        return target

    def _in_place(self, op: Any, args: Any, kwargs: Any) -> StandIn:
        if (plain := out_of_place(op)) is None or torch.Tag.inplace_view in op.tags or type(args[0]) is not StandIn:
            raise Unsupported(f"it writes with `{op.__name__}`, which is no pointwise operation in place")
        _refuse_overlap(*args)
        result = self.__torch_dispatch__(plain, (), args, kwargs)
        if result.shape != args[0].shape or not torch.can_cast(result.dtype, args[0].dtype):
            raise RuntimeError(f"the result of `{name_of(op)}` does not fit the tensor that takes it")
        return self._copy(args[0], result)

    def _raise_amax(self, cell: StandIn, x: StandIn) -> None:
        if not cell.home.is_input or cell.home.written:
            raise Unsupported("it computes the tensor that holds its amax; pass that as an argument of its own")
        self.amaxes.append((cell.source(), x.read()))

    def _leave_to_pytorch(self, op: Any, args: Any, kwargs: Any) -> Any:
        tags = getattr(op, "tags", ())
        if torch.Tag.nondeterministic_seeded in tags:
            raise Unsupported("it draws random numbers")
        if op is torch.ops.aten.index.Tensor:
            raise Unsupported("it indexes by a mask, or along a later axis. Whole rows, slices and `flip` can be fused")
        if torch.Tag.data_dependent_output in tags or torch.Tag.dynamic_output_shape in tags:
            raise Unsupported("it needs a tensor's values on the host")
        if getattr(op, "namespace", "aten") != "aten":
            raise Unsupported(f"our kernels do not have the custom op `{op.name()}`")
        if not (self._takes_anything or all(x.home.is_constant for x in leaves(Tensor, (args, kwargs)))):
            raise Unsupported(f"`{name_of(op)}` is neither pointwise nor a rearrangement that a kernel of ours has")
        device = on_device(kwargs["device"]) if kwargs.get("device") else _device_of(args, kwargs)
        layouts, keywords = mapped(StandIn, lambda x: x.layout_, (args, kwargs))
        found = on_meta(op, *layouts, **keywords | ({"device": "meta"} if "device" in kwargs else {}))
        if not all(isinstance(one, Tensor) for one in (found if isinstance(found, tuple | list) else [found])):
            raise Unsupported("its result is not an ordinary tensor")
        given = [x.untyped_storage() for x in leaves(Tensor, (layouts, keywords))]
        is_view = any(x.untyped_storage() is one for x in leaves(Tensor, found) for one in given)
        if is_view and not (self._takes_anything or op is Tensor.to):
            raise Unsupported("it gives a view, and does not say so")
        call = TorchCall(op, *mapped(StandIn, StandIn.source, (args, kwargs)))
        whole = Origin(Memory(meta((), (), torch.bool), device, made_by=call))

        def result(like: Tensor, *views: TorchCall) -> StandIn:
            layout = meta(like.shape, like.stride(), like.dtype)
            laid = TorchCall(_laid_out, (replace(whole, views=views), tuple(like.shape), like.stride(), like.dtype))
            return StandIn.of(Storage(layout, device, memory=Memory(layout, device, made_by=laid)))

        if isinstance(found, Tensor):
            return result(found)
        return type(found)([result(one, TorchCall(operator.getitem, (place,))) for place, one in enumerate(found)])


def name_of(op: Any) -> str:
    name: str = op.overloadpacket.__name__ if op.namespace == "aten" else op.name()
    return name


def _laid_out(x: Tensor, sizes: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """As the kernels that read it were planned, should PyTorch's kernel and its meta kernel disagree."""
    if (x.shape, x.stride(), x.dtype) == (sizes, strides, dtype) and has_memory(x) and x.data_ptr() % 16 == 0:
        return x
    return x.new_empty_strided(sizes, strides, dtype=dtype).copy_(x)


def _device_of(args: Any, kwargs: Any) -> torch.device:
    """A CPU tensor with no axes goes with any device, as a number does."""
    devices = {x.device for x in leaves(Tensor, (args, kwargs)) if x.dim() or not x.is_cpu}
    if len(devices) > 1:
        raise Unsupported("its tensors are not all on one device")
    return devices.pop() if devices else torch.device("cpu")


def _as_stand_in(x: Tensor) -> StandIn:
    """A real tensor here is one that PyTorch has just made from the function's own numbers."""
    if isinstance(x, StandIn):
        return x
    if x.is_cpu and not x.dim():
        return made("scalar_tensor", [x.item()], dtype=x.dtype)
    layout = meta(x.shape, x.stride(), x.dtype)
    memory = Memory(layout, x.device, alignment=alignment_of(x.data_ptr()), made_by=TorchCall(Constant(x)))
    return StandIn.of(Storage(layout, x.device, memory=memory if x.numel() else None))


def _view(op: Any, args: Any, kwargs: Any) -> Any:
    x, *rest = args
    if any(True for _ in leaves(Tensor, (rest, kwargs))) or (x.home.is_input and name_of(op) == "as_strided"):
        raise Unsupported("it takes a view that depends on more than the tensor's own strides")
    views = *x.views, TorchCall(op, tuple(rest), kwargs, torch.is_grad_enabled())
    if isinstance(found := viewed(op, x.layout_, *rest, **kwargs), Tensor):
        return StandIn.of(x.home, found, views)
    return [StandIn.of(x.home, one, (*views, TorchCall(operator.getitem, (n,)))) for n, one in enumerate(found)]


def is_dense(x: Tensor) -> bool:
    return span(x.shape, x.stride()) == x.numel() and all(x.stride())


def _refuse_overlap(target: StandIn, *others: Any) -> None:
    """Eager raises where it can tell."""

    def reach(x: Tensor) -> tuple[Any, Any]:
        return x.storage_offset() * x.itemsize, (x.storage_offset() + x.numel()) * x.itemsize

    for x in leaves(StandIn, others):
        if x.home is target.home and is_dense(x) and is_dense(target):
            (start, end), (other_start, other_end) = reach(target), reach(x)
            if start < other_end and other_start < end and (reach(x), x.stride()) != ((start, end), target.stride()):
                raise Unsupported("it reads a tensor that overlaps the one that it writes")


def _compute(op: Any, args: Any, kwargs: Any, device: torch.device) -> StandIn:
    name, layouts = name_of(op), [x.layout_ for x in leaves(Tensor, (args, kwargs))]
    shape = _broadcast([tuple(x.shape) for x in layouts])
    layout = layout_of(op, shape, *args, **kwargs)
    dtype = operand_dtype(name, [x.layout_ if type(x) is StandIn else x for x in args], layout.dtype)
    if device.type != "cpu" and any(x.dtype != dtype for x in layouts):
        layout = _with_no_copies(op, args, kwargs, dtype, layout)
    check_numbers(op, args, kwargs, dtype, device)
    args, kwargs = mapped(StandIn, partial(StandIn.read, elements=layout.numel()), (args, kwargs))
    for place, x in enumerate(args):
        is_on_host = isinstance(x, Node) and x.device != device and x.name != "fill"
        if is_on_host and ((name, place) == ("pow", 1) or (name in DIVISIONS and x.name != "load")):
            raise Unsupported(f"how eager computes `{name}` depends on the value of this CPU tensor")
    return StandIn.of(Storage(layout, device, Node(name, shape, layout.dtype, device, args, kwargs, dtype)))


def _broadcast(shapes: list[tuple[int, ...]]) -> tuple[int, ...]:
    found = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, size in enumerate(shape, -len(shape)):
            if size != 1 and found[axis] not in (1, size):
                raise RuntimeError(f"the shapes {shapes} do not broadcast")
            found[axis] = found[axis] if size == 1 else size
    return tuple(found)


def _with_no_copies(op: Any, args: Any, kwargs: Any, dtype: torch.dtype, result: Tensor) -> Tensor:
    """A CPU first copies operands of other dtypes, and takes the result's layout from the copies. A GPU does not."""
    condition = CONDITIONS.get(op.overloadpacket.__name__)
    alike = [
        meta(x.shape, x.stride(), dtype) if isinstance(x, Tensor) and x.dim() and place != condition else x
        for place, x in enumerate(args)
    ]
    return meta(result.shape, layout_of(op, result.shape, *alike, **kwargs).stride(), result.dtype)


def _quantize(x: StandIn, floor: float, offsets: StandIn | None, maxima: Any, *fields: Any) -> list[StandIn]:
    if maxima or (offsets is not None and offsets.home.written):
        raise Unsupported("it quantizes a shard, or by offsets that it has just written")
    recipe, memories = Recipe(*fields), list[Memory]()
    groups = () if offsets is None else (offsets.source(), place_of(offsets.layout_))
    node = Node("quantize", tuple(x.shape), x.dtype, x.device, (x.read(), floor, recipe, *groups), results=memories)
    for shape, dtype in recipe.results(x.shape, None if offsets is None else offsets.shape[0]):
        memories.append(Memory(meta(shape, dense_strides(shape), getattr(torch, dtype)), x.device, value=node))
    return [StandIn.of(Storage(memory.layout, x.device, node, memory)) for memory in memories]
