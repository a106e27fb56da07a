"""Runs ATen's operations on stand-ins. Nothing is computed: each result learns its layout and its value's node."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tma_transpose.errors import Unsupported
from tma_transpose.ir.problem import alignment_of, dense_strides
from tma_transpose.ir.recipes import Recipe
from tma_transpose.pytorch.fusing.miniatures import layout_of
from tma_transpose.pytorch.fusing.moves import MOVES
from tma_transpose.pytorch.fusing.nodes import Memory, Node, Place, place_of
from tma_transpose.pytorch.fusing.numbers import check_numbers
from tma_transpose.pytorch.fusing.pointwise import CONDITIONS, operand_dtype
from tma_transpose.pytorch.fusing.stand_ins import StandIn, Storage, meta, moved
from tma_transpose.pytorch.fusing.translation import POINTWISE
from tma_transpose.pytorch.fusing.trees import mapped, tensors_in
from tma_transpose.runtime.signature import Signature, signature
from tma_transpose.runtime.torch_private import (
    dispatching_to,
    is_mutating,
    lazily_signed,
    out_of_place,
    tree_flatten,
    tree_unflatten,
    whole_dispatcher,
)

MAKERS = ("empty", "empty_strided", "zeros", "ones", "full", "scalar_tensor")  # also as new_* and *_like
Description = tuple[Signature, bool, bool, bool]


def describe(x: Tensor) -> Description:
    return signature(x), x.requires_grad, x.is_conj(), x.is_neg()


def input_at(position: int, description: Description) -> StandIn:
    (sizes, strides, dtype, device, address), requires_grad, is_conj, is_neg = description
    layout = meta(sizes, strides, dtype)
    home = Storage(layout, device, memory=Memory(layout, device, position, alignment_of(address)))
    new = StandIn.of(home, lazily_signed(layout, is_conj, is_neg))
    new.requires_grad = requires_grad
    return new


class Recorder:
    """PyTorch gets what cannot be fused, if that makes a constant or with `takes_anything`. Else it is refused."""

    def __init__(self, takes_device: Callable[[torch.device], bool], takes_anything: bool = False) -> None:
        self._takes_device, self._takes_anything = takes_device, takes_anything

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with whole_dispatcher(), dispatching_to(self):
            yield

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = mapped(Tensor, _as_stand_in, (args, kwargs or {}))
        name = op.overloadpacket.__name__ if op.namespace == "aten" else op.name()
        if name == "lift_fresh":
            return args[0]
        if name == "_conj" and isinstance(args[0], complex):  # in the gradient of a product with a number
            return _make("scalar_tensor", [args[0].conjugate()], dtype=torch.complex128)
        if op.is_view:
            return _view(op, args, kwargs)
        if name == "copy_":
            return self._copy(*args[:2])
        if name == "tma_transpose::quantize":
            return _quantize(*args)
        if name.removeprefix("new_").removesuffix("_like") in MAKERS and not is_mutating(op):
            return _make(name, list(args), **kwargs)
        if name in MOVES and "out" not in kwargs:
            with dispatching_to(self):
                return MOVES[name](*args, **kwargs)
        if is_mutating(op):
            return self._in_place(op, args, kwargs)
        if name in POINTWISE and op is not torch.ops.aten.round.decimals:
            device = _device_of(args, kwargs)
            if self._takes_device(device) or not any(x.dim() for x in _tensors(args, kwargs)):
                return _compute(op, args, kwargs, device)
        return self._leave_to_pytorch(op, args, kwargs)

    def _copy(self, target: StandIn, source: Any) -> StandIn:
        if not isinstance(source, Tensor):
            source = _make("scalar_tensor", [source], dtype=target.dtype)
        if source.device != target.device and (source.dim() or not source.is_cpu):
            if not source.home.is_constant:
                raise Unsupported("it moves a tensor between devices")
            source = self._leave_to_pytorch(Tensor.to, (source,), {"device": target.device})
        value, shape = source.read(), tuple(target.shape)
        if value.shape != shape:
            dense = meta(value.shape, dense_strides(value.shape), value.dtype)
            value = moved(value, Place(shape, dense.expand(shape).stride()))
        if value.name == "fill":
            value = replace(value, device=target.device)
        if (value.dtype, value.device) != (target.dtype, target.device):
            value = Node("cast", shape, target.dtype, target.device, (value,))
        target.write(value)
        return target

    def _in_place(self, op: Any, args: Any, kwargs: Any) -> StandIn:
        name = op.overloadpacket.__name__
        if (plain := out_of_place(op)) is None or torch.Tag.inplace_view in op.tags:
            raise Unsupported(f"it writes with `{op.__name__}`, which is no pointwise operation in place")
        result = self.__torch_dispatch__(plain, (), args, kwargs)
        if result.shape != args[0].shape or not torch.can_cast(result.dtype, args[0].dtype):
            raise RuntimeError(f"the result of `{name}` does not fit the tensor that takes it")
        return self._copy(args[0], result)

    def _leave_to_pytorch(self, op: Any, args: Any, kwargs: Any) -> Any:
        tensors, tags = _tensors(args, kwargs), getattr(op, "tags", ())
        if torch.Tag.nondeterministic_seeded in tags:
            raise Unsupported("it draws random numbers")
        if op is torch.ops.aten.index.Tensor:
            raise Unsupported("it indexes by a tensor or a list. Slices, `flip` and `stack` can be fused")
        if torch.Tag.data_dependent_output in tags or torch.Tag.dynamic_output_shape in tags:
            raise Unsupported("it needs a tensor's values on the host")
        if not (self._takes_anything or all(x.home.is_constant for x in tensors)):
            what = f"`{op.overloadpacket.__name__}`" if op.namespace == "aten" else f"the custom op `{op.name()}`"
            raise Unsupported(f"{what} is no move or pointwise operation that a kernel of ours has")
        device = _indexed(kwargs.get("device")) if kwargs.get("device") else _device_of(args, kwargs)
        on_meta, keywords = mapped(StandIn, lambda x: x.layout_, (args, kwargs))
        layouts, shape = tree_flatten(op(*on_meta, **keywords | ({"device": "meta"} if "device" in kwargs else {})))
        if not all(isinstance(found, Tensor) for found in layouts):
            raise Unsupported("its result is no tensor that a kernel could compute")
        leaves, structure = tree_flatten((args, kwargs))
        leaves = [... if isinstance(leaf, Tensor) else leaf for leaf in leaves]

        def make(place: int, *real: Tensor) -> Tensor:
            given = iter(real)
            args, kwargs = tree_unflatten([next(given) if leaf is ... else leaf for leaf in leaves], structure)
            result: Tensor = tree_flatten(op(*args, **kwargs))[0][place]
            return result

        sources, results = tuple(x.source() for x in tensors), []
        for place, found in enumerate(layouts):
            layout = meta(found.shape, found.stride(), found.dtype)
            memory = Memory(layout, device, make=partial(make, place), sources=sources)
            results.append(StandIn.of(Storage(layout, device, memory=memory)))
        return tree_unflatten(results, shape)


def _tensors(args: Any, kwargs: Any) -> list[StandIn]:
    return list(tensors_in(args, kwargs))


def _indexed(device: Any) -> torch.device:
    found = torch.device(device or "cpu")
    return torch.device("cuda", torch.cuda.current_device()) if found == torch.device("cuda") else found


def _device_of(args: Any, kwargs: Any) -> torch.device:
    """A CPU tensor with no axes goes with any device, as a number does."""
    devices = {x.device for x in _tensors(args, kwargs) if x.dim() or not x.is_cpu}
    if len(devices) > 1:
        raise Unsupported("its tensors are not all on one device")
    return devices.pop() if devices else torch.device("cpu")


def _as_stand_in(x: Tensor) -> StandIn:
    """A real tensor here is one that PyTorch has just made from the function's own numbers."""
    if isinstance(x, StandIn):
        return x
    layout = meta(x.shape, x.stride(), x.dtype)
    memory = Memory(layout, x.device, alignment=alignment_of(x.data_ptr()), make=lambda: x, is_kept=True)
    return StandIn.of(Storage(layout, x.device, memory=memory))


def _view(op: Any, args: Any, kwargs: Any) -> Any:
    x, *rest = args
    if _tensors(rest, kwargs) or (x.home.is_input and op is torch.ops.aten.as_strided.default):
        raise Unsupported("it takes a view that depends on more than the tensor's own strides")
    grad_mode = contextlib.nullcontext if torch.is_grad_enabled() else torch.no_grad

    def again(place: int | None, real: Tensor) -> Tensor:
        with grad_mode():
            found = op(real, *rest, **kwargs)
        result: Tensor = found if place is None else found[place]
        return result

    found = op(x.layout_, *rest, **kwargs)
    if isinstance(found, Tensor):
        return StandIn.of(x.home, found, (*x.views, partial(again, None)))
    return [StandIn.of(x.home, layout, (*x.views, partial(again, place))) for place, layout in enumerate(found)]


def _make(name: str, args: list[Any], dtype: Any = None, device: Any = None, **options: Any) -> StandIn:
    kind, order = name.removeprefix("new_").removesuffix("_like"), options.get("memory_format")
    if kind != name:
        model = args.pop(0)
        dtype, device = dtype or model.dtype, device or model.device
    if kind == "scalar_tensor":
        args, number = [()], torch.scalar_tensor(args[0], dtype=dtype, device="cpu")
    elif kind == "full":
        number = torch.full((), args.pop(), dtype=dtype, device="cpu")
    else:
        number = getattr(torch, kind.removesuffix("_strided"))((), dtype=dtype, device="cpu")
    if name.endswith("_like"):
        layout = layout_of(
            torch.empty_like, model.shape, model, dtype=dtype, memory_format=order or torch.preserve_format
        )
    elif kind == "empty_strided":
        layout = meta(args[0], args[1], number.dtype)
    else:
        layout = torch.empty(args[0], dtype=number.dtype, device="meta", memory_format=order)
    home = Storage(layout, _indexed(device))
    if not kind.startswith("empty"):
        home.value = Node("fill", tuple(layout.shape), layout.dtype, home.device, (number.item(),))
    return StandIn.of(home)


def _compute(op: Any, args: Any, kwargs: Any, device: torch.device) -> StandIn:
    name, layouts = op.overloadpacket.__name__, [x.layout_ for x in _tensors(args, kwargs)]
    shapes = {tuple(x.shape) for x in layouts} or {()}
    shape = tuple(shapes.pop() if len(shapes) == 1 else torch.broadcast_tensors(*layouts)[0].shape)
    layout = layout_of(op, shape, *args, **kwargs)
    dtype = operand_dtype(name, [x.layout_ if type(x) is StandIn else x for x in args], layout.dtype)
    if device.type != "cpu" and any(x.dtype != dtype for x in layouts):
        layout = _with_no_copies(op, args, kwargs, dtype, layout)
    check_numbers(op, args, kwargs, dtype, device)
    args, kwargs = mapped(StandIn, StandIn.read, (args, kwargs))
    return StandIn.of(Storage(layout, device, Node(name, shape, layout.dtype, device, args, kwargs, dtype)))


def _with_no_copies(op: Any, args: Any, kwargs: Any, dtype: torch.dtype, result: Tensor) -> Tensor:
    """A CPU first copies operands of other dtypes, and takes the result's layout from the copies. A GPU does not."""
    condition = CONDITIONS.get(op.overloadpacket.__name__)
    alike = [
        meta(x.shape, x.stride(), dtype) if isinstance(x, Tensor) and x.dim() and place != condition else x
        for place, x in enumerate(args)
    ]
    return meta(result.shape, layout_of(op, result.shape, *alike, **kwargs).stride(), result.dtype)


def _quantize(x: StandIn, floor: float, offsets: StandIn | None, maxima: Any, *fields: Any) -> list[StandIn]:
    if offsets is not None and offsets.home.value is not None:
        raise Unsupported("it computes the offsets of `quantize`; pass them as an argument instead")
    recipe, memories = Recipe(*fields), list[Memory]()
    groups = () if offsets is None else (offsets.source(), place_of(offsets.layout_))
    node = Node("quantize", tuple(x.shape), x.dtype, x.device, (x.read(), floor, recipe, *groups), results=memories)
    for shape, dtype in recipe.results(x.shape, None if offsets is None else offsets.shape[0]):
        memories.append(Memory(meta(shape, dense_strides(shape), getattr(torch, dtype)), x.device, value=node))
    return [StandIn.of(Storage(memory.layout, x.device, node, memory)) for memory in memories]
