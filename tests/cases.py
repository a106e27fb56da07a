"""Hypothesis strategies for copies and fusions, and the check of one case."""

from dataclasses import dataclass, replace
from math import prod

import torch
from hypothesis import strategies as st
from support import FP8, HAS_NVFUSER, Guarded, T, assert_identical, random_bits

from tma_transpose.errors import InvalidParams, Unsupported, ValidationError
from tma_transpose.ir.analysis import Result, analyze_permute
from tma_transpose.ir.problem import alignment_of, span
from tma_transpose.kernels import OWN_RENDERER
from tma_transpose.planner import make_plan
from tma_transpose.planning.gpu import H100
from tma_transpose.planning.params import CHOICES, TransposeParams
from tma_transpose.runtime import launch
from tma_transpose.runtime.signature import info_of, signature
from tma_transpose.targets import analyze_target, flag_renderer

COPY_DTYPES = [torch.uint8, torch.bool, torch.int16, torch.bfloat16, torch.float32, torch.complex64, torch.complex128]
FUSED_DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64, FP8, torch.int32, torch.int64, torch.bool]
# On small integers these are exact in float32, so the reference does not depend on rounding or on FMA.
UNARY = {"neg": torch.neg, "abs": torch.abs, "relu": torch.relu}
BINARY = {"add": torch.add, "sub": torch.sub, "maximum": torch.maximum, "minimum": torch.minimum}
CHANGING = st.sampled_from([None] * 12 + [(axis, is_cut) for axis in (0, -1, -2) for is_cut in (False, True)])
POWERS = {
    "tile_size1": (16, 32, 64, 96, 128, 256),
    "tile_size2": (8, 16, 32, 64, 128, 256),
    "chunks_per_thread": (2, 4, 8, 16),
    "elements_per_chunk": (1, 2, 4, 8),
    "sub_tile_width": (1, 2, 4, 8),
    "lanes_along_free_side": (4, 8, 16, 32),
    "resident_blocks": (1, 3, 8),
}


@dataclass(frozen=True)
class Layout:
    dtype: torch.dtype
    shape: tuple
    strides: tuple
    offset: int

    def filled(self, device, fill):
        memory = fill((self.offset + span(self.shape, self.strides),), self.dtype, device)
        return memory.as_strided(self.shape, self.strides, self.offset)


@st.composite
def shapes(draw, max_elements):
    is_round = draw(st.booleans())
    long = st.integers(1, 20).map(lambda n: 16 * n) if is_round else st.integers(2, 330)
    sizes = [draw(long), draw(long), *draw(st.lists(st.integers(1, 5) | long, max_size=5))]
    while prod(sizes) > max_elements:
        longest = max(range(len(sizes)), key=lambda axis: sizes[axis] * (8 if axis > 1 else 1))
        sizes[longest] = sizes[longest] // 32 * 16 if is_round and sizes[longest] >= 32 else sizes[longest] // 2
    return tuple(sizes)


@st.composite
def layouts(draw, shape, dtypes, inner, may_broadcast=True):
    """Mostly plain and aligned, since each oddity alone takes an operand off TMA."""
    oddities = draw(
        st.sampled_from([""] * 6 + ["gaps", "gaps", "offset", "step", "expanded", "broadcast", "gaps offset"])
    )
    order = draw(st.permutations([axis for axis in range(len(shape)) if axis != inner]))
    sizes, strides, stride = list(shape), [0] * len(shape), 2 if "step" in oddities else 1
    for axis in (inner, *order):
        if may_broadcast and oddities in ("expanded", "broadcast") and draw(st.booleans()):
            sizes[axis] = 1 if oddities == "broadcast" else sizes[axis]
            continue
        strides[axis] = stride
        # Gaps after every short axis would multiply a tensor's memory a thousandfold.
        has_gap = "gaps" in oddities and (axis == inner or (axis == order[0] and shape[axis] >= 8))
        stride *= shape[axis] + (draw(st.sampled_from([0, 1, 16, -shape[axis] % 16])) if has_gap else 0)
    offset = draw(st.integers(1, 17)) if "offset" in oddities else 0
    return Layout(draw(st.sampled_from(dtypes)), tuple(sizes), tuple(strides), offset)


def parameters():
    one = st.one_of([st.tuples(st.just(name), st.sampled_from(values)) for name, values in (CHOICES | POWERS).items()])
    return st.lists(one, max_size=3).map(dict)


def run_parameters():
    """The heuristic keeps the run kernel for tensors larger than most of these."""
    names = ("tile_size1", "tile_size2", "use_tma_load", "whole_sectors", "tile_order", "cache_policy")
    optional = {name: st.sampled_from((CHOICES | POWERS)[name]) for name in names}
    return st.fixed_dictionaries({"method": st.just("runs")}, optional=optional)


def inner_axes(shape):
    return st.sampled_from([0, 1, 0, 1, len(shape) - 1])


@dataclass(frozen=True)
class Copy:
    source: Layout
    target: Layout
    params: dict
    changing: tuple[int, bool] | None = None  # picks an axis, and whether a tile may be longer than it

    def prepare(self, device):
        """The analysis, its arguments, guarded outputs, and their expected values."""
        x, t = self.source.filled(device, random_bits), self.target
        out = Guarded(t.shape, t.dtype, device, t.strides, t.offset)
        x = x.expand(t.shape)
        result = Result(info_of(signature(out.tensor)))
        return analyze_permute(info_of(signature(x)), range(x.dim()), x.itemsize, result), [x], [out], [x]


@st.composite
def copies(draw, max_elements):
    shape, dtypes = draw(shapes(max_elements)), [draw(st.sampled_from(COPY_DTYPES))]
    source = draw(layouts(shape, dtypes, draw(inner_axes(shape))))
    target = draw(layouts(shape, dtypes, draw(inner_axes(shape)), False))
    return Copy(source, target, draw(parameters() | run_parameters()), draw(CHANGING))


@dataclass(frozen=True)
class Fusion:
    inputs: list  # Layouts, and a number
    steps: list  # (op, sources)
    outputs: list  # (value, dtype, dims)
    params: dict
    is_definition: bool  # written for nvFuser, not for PyTorch
    changing: tuple[int, bool] | None = None

    def prepare(self, device):
        arguments = [x.filled(device, _small_integers) if isinstance(x, Layout) else x for x in self.inputs]
        analysis, passed = analyze_target(
            self._definition(arguments) if self.is_definition else self._in_torch, arguments
        )
        values = [x.double() if isinstance(x, torch.Tensor) else torch.tensor(x, device=device) for x in arguments]
        for op, sources in self.steps:
            values.append((UNARY | BINARY)[op](*(values[source] for source in sources)))
        limits = {FP8: 448}
        expected = [
            values[value].clamp(-limits.get(dtype, 2**20), limits.get(dtype, 2**20)).to(dtype).permute(dims)
            for value, dtype, dims in self.outputs
        ]
        tensors = (result.tensor for result in analysis.results)
        return (
            analysis,
            passed,
            [Guarded(t.sizes, getattr(torch, t.dtype), device, t.strides) for t in tensors],
            expected,
        )

    def _in_torch(self, *inputs):
        values = [
            x.float() if isinstance(x, torch.Tensor) else torch.full_like(inputs[0], x, dtype=torch.float32)
            for x in inputs
        ]
        for op, sources in self.steps:
            values.append((UNARY | BINARY)[op](*(values[source] for source in sources)))
        return [T(values[value].to(dtype), dims) for value, dtype, dims in self.outputs]

    def _definition(self, arguments):
        from definitions import P, define, nv_dtype, ops

        def body(*inputs):
            values = [ops.cast(x, nv_dtype(torch.float32)) if x.is_tensor() else x for x in inputs]
            for op, sources in self.steps:
                values.append(getattr(ops, op)(*(values[source] for source in sources)))
            return [P(ops.cast(values[value], nv_dtype(dtype)), dims) for value, dtype, dims in self.outputs]

        return define(body, *arguments)


@st.composite
def fusions(draw, max_elements):
    shape = draw(shapes(max_elements))
    dtypes = draw(st.lists(st.sampled_from(FUSED_DTYPES), min_size=1, max_size=2))
    inputs = [draw(layouts(shape, dtypes, 0, False))]
    inputs += draw(st.lists(inner_axes(shape).flatmap(lambda inner: layouts(shape, dtypes, inner)), max_size=3))
    inputs += draw(st.lists(st.integers(-3, 3).map(float), max_size=1))
    steps, whole = [], [0]
    for other in range(1, len(inputs)):
        steps.append((draw(st.sampled_from(sorted(BINARY))), (whole[-1], other)))
        whole.append(len(inputs) + len(steps) - 1)
    for op in draw(st.lists(st.sampled_from(sorted(UNARY)), min_size=1, max_size=2)):
        steps.append((op, (whole[-1],)))
        whole.append(len(inputs) + len(steps) - 1)
    outputs = []
    for place, value in enumerate([whole[-1], *draw(st.lists(st.sampled_from(whole[1:]), max_size=2))]):
        inner = draw(inner_axes(shape)) if place else 1
        dims = [*draw(st.permutations([axis for axis in range(len(shape)) if axis != inner])), inner]
        outputs.append((value, draw(st.sampled_from(dtypes)), dims))
    return Fusion(
        inputs,
        steps,
        outputs,
        draw(parameters() | run_parameters()),
        draw(st.booleans()) and HAS_NVFUSER,
        draw(CHANGING),
    )


def plan_case(case, problem, gpu=H100):
    """Parameters that are illegal must say so. The heuristic's then take their place."""
    if case.changing is not None:
        axis, is_always_cut = case.changing
        problem = replace(problem, changing_axis=axis % len(problem.sizes), is_always_cut=is_always_cut)
    for params in (case.params, {}):
        try:
            return make_plan(problem, gpu, TransposeParams(**params))
        except (InvalidParams, ValidationError) as refusal:
            assert params and len(str(refusal)) > 30
        except Unsupported as refusal:
            assert "too small to fill a block" in str(refusal)
    return make_plan(problem, gpu, TransposeParams(method="registers"))


def has_its_parameters(case, plan):
    """A plan drops interleaved rows where its tensor map has no axis for them."""
    return case.params.items() - {("interleave_rows", True)} <= plan.params.given().items()


def check_case(case, device):
    """One plan, through each renderer. Returns it, or None for a fusion that is not ours to run."""
    try:
        analysis, arguments, outputs, expected = case.prepare(device)
    except Unsupported as refusal:
        assert "is a view" in str(refusal) or "not a transpose" in str(refusal)
        return None
    place = outputs[0].tensor.device
    plan = plan_case(case, analysis.problem, launch.gpu_of(place))
    tensors = [*(arguments[operand.position] for operand in plan.problem.inputs), *(out.tensor for out in outputs)]
    assert all(alignment_of(x.data_ptr()) >= o.alignment for x, o in zip(tensors, plan.problem.operands, strict=True))
    names = set()
    for renderer in [OWN_RENDERER, flag_renderer()] if HAS_NVFUSER and plan.params.method != "runs" else [OWN_RENDERER]:
        launcher = launch.Launcher(plan, place, renderer)
        assert launcher.name not in names
        names.add(launcher.name)
        launcher.launch([x.data_ptr() for x in tensors], arguments)
        for out, wanted in zip(outputs, expected, strict=True):
            found = out.tensor
            if isinstance(case, Fusion):  # maximum and relu leave the sign of a zero open
                found, wanted = found.double() + 0.0, wanted.double() + 0.0
            assert_identical(found.contiguous(), wanted.contiguous())
            out.assert_surroundings_untouched()
            out.memory.fill_(out.POISON)
    return plan


def _small_integers(shape, dtype, device):
    return torch.randint(0 if dtype == torch.bool else -15, 2 if dtype == torch.bool else 16, shape, device=device).to(
        dtype
    )
