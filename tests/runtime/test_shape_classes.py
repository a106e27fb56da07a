"""A shape that joins a class gets what planning it with that class's parameters would give, and is not planned."""

import gc
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from emulator import Unlaunched
from functions import random_function
from quantizing import assert_same, reference
from support import FIRST_SEED, FP8, Guarded, T, assert_identical, forget_changing_sizes, random_bits
from torch.nn import functional as F

import tma_transpose as tt
from tma_transpose.heuristics.candidates import price
from tma_transpose.ir.problem import dense_strides
from tma_transpose.ir.recipes import BLOCKS, LAYOUTS, Recipe
from tma_transpose.planner import make_plan
from tma_transpose.planning.gpu import KNOWN_GPUS
from tma_transpose.planning.layout import laid_out
from tma_transpose.planning.params import TransposeParams
from tma_transpose.pytorch import cast, permute, quantize
from tma_transpose.pytorch.fusing import planners
from tma_transpose.pytorch.fusing.recording.translation import translate
from tma_transpose.runtime import call, launch, shape_classes
from tma_transpose.targets import survey
from tma_transpose.validators import validate

CPU = torch.device("cpu")


@pytest.fixture
def planning_only(emulated, monkeypatch):
    monkeypatch.setattr(launch, "Launcher", Unlaunched)


@pytest.fixture
def planned(monkeypatch):
    """The problems that were planned in full."""
    problems = []
    monkeypatch.setattr(call, "make_plan", lambda problem, *rest: problems.append(problem) or make_plan(problem, *rest))
    return problems


def random_family(generator):
    """Gives a function from sizes to the arguments of `call_for`, and sizes to start from."""
    rank, kind = generator.choice([2, 2, 3, 4]), generator.choice(["permute", "permute", "cast", "quantize"])
    dtype = generator.choice([torch.bfloat16, torch.float32, *[torch.uint8, torch.float64] * (kind == "permute")])
    dims, has_target = tuple(generator.sample(range(rank), rank)), generator.random() < 0.3
    order = generator.choice([None, None, generator.sample(range(rank), rank)])
    gap, address = generator.choice([0, 0, 0, 1, 8]), generator.choice([0, 0, 0, dtype.itemsize])
    flag, has_scales = generator.random() < 0.3, generator.random() < 0.3
    recipe = Recipe(
        generator.choice(list(BLOCKS)), "float8_e4m3fn", generator.choice(list(LAYOUTS)), True, 1 + 15 * flag
    )

    def tensor(sizes, dtype, order=None, gap=0, address=0):
        return tuple(sizes), dense_strides([size + gap for size in sizes], order), dtype, CPU, address

    def arguments(sizes):
        x = tensor(sizes, dtype, order, gap, address)
        if kind == "permute":
            target = tensor([sizes[dim] for dim in dims], dtype, gap=gap) if has_target else None
            return permute._analyze, (x, target), dims, flag and not has_target
        if kind == "quantize":
            has_groups = has_target and rank == 2 and recipe.measures_first
            return quantize._analyze, (x, tensor([5], torch.int32) if has_groups else None), recipe
        pair = tensor(sizes, FP8), tensor([*sizes[:-2], *sizes[:-3:-1]], FP8)
        scale = tensor([sizes[-2], 1], torch.float32) if has_scales else None
        amax = tensor([1], torch.float32) if flag and has_target else None
        return cast._analyze, (x, scale, *(pair if has_target else (None, None)), amax), FP8

    longest = generator.choice([10, 14, 18, 22, 26, 32]) / rank
    return arguments, [generator.choice([1, 8, 32]) * round(2 ** generator.uniform(0, longest)) for _ in range(rank)]


def numbers_of(tensors):
    return [number for key in tensors if key for number in (*key[0], *key[1])]


def class_of(analyze, tensors, *settings):
    first = call.Call(analysis := analyze(*tensors, *settings), CPU)
    known = shape_classes.ShapeClass(first, analyze, tensors, settings, numbers_of(tensors))
    assert known.measures_of(*known.numbers) == first.measures_for(analysis, first.plan)
    return known


def admits(known, analyze, tensors, *settings):
    """Whether it admits another shape than its first. If so, it gives what a full plan of that shape would."""
    measures, model = known.measures_of(*numbers_of(tensors)), known.first.plan
    if measures is None or numbers_of(tensors) == known.numbers:
        return False
    analysis = analyze(*tensors, *settings)
    validate(alone := laid_out(analysis.problem, model.params, model.gpu))
    assert [(p.kernel, p.shared_bytes) for p in alone.passes] == [(p.kernel, p.shared_bytes) for p in model.passes]
    for own, first in zip(alone.tensor_maps, model.tensor_maps, strict=True):
        assert own is first or replace(own, sizes=first.sizes, strides=first.strides) == first
    assert [o.position for o in alone.problem.operands] == [o.position for o in model.problem.operands]
    assert [s.position for s in alone.problem.scalars] == [s.position for s in model.problem.scalars]
    assert (measures, analysis.arguments) == (known.first.measures_for(analysis, alone), known.first.arguments)
    return True


@pytest.mark.long
@pytest.mark.parametrize("gpu", ["h100", "gb200"])
@pytest.mark.parametrize("seed", range(3))
def test_every_shape_that_a_class_admits_has_its_kernels_and_passes_the_validators(
    seed, gpu, planning_only, monkeypatch
):
    monkeypatch.setattr(launch, "gpu_of", lambda device: KNOWN_GPUS[gpu])
    generator, methods = random.Random(f"{seed} {gpu}"), []
    for _ in range(60):
        arguments, sizes = random_family(generator)
        try:
            known = class_of(*arguments(sizes))
        except tt.Unsupported:
            continue
        for _ in range(40):  # near and far, and not only those that would be filed with it
            steps = [generator.choice([0, 0, 1, 8, 32, size]) * generator.randint(-3, 3) for size in sizes]
            if admits(known, *arguments([max(size + step, 1) for size, step in zip(sizes, steps, strict=True)])):
                methods.append(known.first.plan.params.method)
    assert len(methods) > 200 and set(methods) == {"tma", "registers", "runs", "blocks"}


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:Casting complex values", "ignore:ComplexHalf", "ignore:.*deprecated")
@pytest.mark.parametrize("part", range(2))
def test_so_does_every_shape_of_a_random_function(part, planning_only, monkeypatch):
    outlines, admitted = [], Counter()

    def translating(numbers, forms):
        outlines.append((translate, [numbers], forms))
        return translate(numbers, forms)

    monkeypatch.setattr(planners, "translate", translating)
    for seed in range(FIRST_SEED + 60 * part, FIRST_SEED + 60 * (part + 1)):
        function, generator, classes = random_function(seed), random.Random(seed), {}
        grown = generator.choice(function.layouts[0][0])
        for more in (0, 96, 192, 288, 97, 193, 289):
            layouts = [([n + more * (n == grown) for n in shape], *rest) for shape, *rest in function.layouts]
            inputs = [torch.empty_permuted(s, order, dtype=d).requires_grad_(g) for s, d, order, _, g in layouts]
            outlines.clear()
            forget_changing_sizes()
            with suppress(RuntimeError, IndexError, tt.Unsupported):  # many of its lines suit only some sizes
                survey(function.compiled(), inputs)
            for outline in outlines[-1:]:
                alike = classes.setdefault(outline[-1], [])
                if not (found := [known for known in alike if admits(known, *outline)]):
                    with suppress(tt.Unsupported):
                        alike.append(class_of(*outline))
                admitted.update(any(o.window for o in known.first.plan.problem.operands) for known in found)
    assert admitted[False] > 40 and admitted[True] > 10, admitted


@pytest.mark.long
def test_a_classs_parameters_are_about_as_cheap_as_each_shapes_own(planning_only):
    generator, excess = random.Random(0), []
    for _ in range(40):
        classes, dtype = shape_classes.ShapeClasses(), generator.choice([torch.bfloat16, torch.float32])
        octaves, rests = ([generator.choice(values) for _ in "ab"] for values in (range(9, 13), (0, 0, 1, 4, 8)))
        for _ in range(6):
            sizes = tuple(generator.randrange(2**n, 2 * 2**n, 32) + r for n, r in zip(octaves, rests, strict=True))
            arguments = ((sizes, dense_strides(sizes), dtype, CPU, 0), None), (1, 0), False
            model = classes.call_for(CPU, permute._analyze, *arguments).plan
            problem = permute._analyze(*arguments[0], *arguments[1:]).problem
            if problem.sizes not in (model.problem.sizes, model.problem.sizes[::-1]):
                excess.append(price(laid_out(problem, model.params, model.gpu)) - price(make_plan(problem, model.gpu)))
    assert len(excess) > 80 and sum(excess) / len(excess) < 0.01


def test_a_class_ends_where_a_limit_does(planning_only):
    classes = shape_classes.ShapeClasses()

    def kernel(rows):
        x = (rows, 8, 32), (256, 32, 1), torch.float32, CPU, 0
        return classes.call_for(CPU, permute._analyze, (x, None), (0, 2, 1), False).plan.kernel

    assert kernel(2**22 - 64) == kernel(2**22 - 32) and not kernel(2**22 - 32).wide_indices
    assert kernel(2**22).wide_indices


def check_transpose(x):
    assert_identical(tt.transpose(x), T(x))


def check_out(x):
    guarded = Guarded(x.mT.shape, x.dtype, x.device, (x.shape[0] + 8, 1))
    assert_identical(tt.transpose(x, out=guarded.tensor).contiguous(), T(x))
    guarded.assert_surroundings_untouched()


def check_head_split(x):
    heads = x.view(1, len(x), 4, -1)
    assert_identical(tt.permute(heads, (0, 2, 1, 3)), T(heads, (0, 2, 1, 3)))


def check_cast(x):
    cast, transposed = tt.cast_transpose(x, FP8, 2.0, amax=(amax := torch.zeros((), device=x.device)))
    assert_identical(cast, (x.float() * 2).to(FP8))
    assert_identical(transposed, T(cast))
    assert amax == x.abs().max()


def check_quantize(x):
    assert_same(tt.quantize(x, "row"), reference(x, "row"))


@pytest.mark.parametrize("first", [136, 137])
@pytest.mark.parametrize("check", [check_transpose, check_out, check_head_split, check_cast, check_quantize])
def test_new_lengths_give_the_right_values_and_are_not_planned(check, first, device, planned, launches):
    lengths = first, first + 32, first + 96, first + 32, first
    for length in lengths:
        check(torch.randn(length, 320, device=device, dtype=torch.bfloat16))
    assert len(planned) == 1 and len(launches) == len(lengths) * len(launches[-1].passes)


FUSED = {
    "sum": lambda x: T((x + x[0]).relu()),
    "head split": lambda x: x.view(len(x), 4, -1).transpose(0, 1).contiguous(),
    "slices": lambda x: T(x[8:] - x[:-8]),
    "pad and join": lambda x: T(torch.cat([F.pad(x, (0, 0, 8, 8), value=3), -x[:-16]], 0)),
    "equal parts": lambda x: torch.cat([-x[:, 48:], x[:, :48]], 1) * x,
    "equal parts along the length": lambda x: T(torch.cat([x, -x])),
    "NaN as a number": lambda x: T(F.pad(x, (8, 8), value=float("nan")).nan_to_num(2.0)),
    "flip": lambda x: T(x.flip(0)),
    "constant": lambda x: T(x * (torch.arange(len(x), device=x.device) % 3)[:, None]),
    "view of a result": lambda x: T(-x)[:, len(x) // 2 :],
}


@pytest.mark.parametrize("name", FUSED)
def test_new_lengths_of_a_fused_function_and_its_gradient_are_not_planned(name, device, planned, launches):
    fused, counts = tt.fuse(FUSED[name], strict=True), []
    for length in (168, 200, 232, 168):
        x = torch.randint(-3, 4, (length, 96), device=device).float().requires_grad_()
        launches.clear()
        found, expected = fused(x), FUSED[name](x)
        assert_identical(found.detach(), expected.detach())
        assert torch.equal(*(torch.autograd.grad(y, x, expected.detach())[0] for y in (found, expected)))
        assert len(launches) >= 2
        counts.append(len(planned))
    assert len(set(counts)) == 1


def test_nor_are_those_of_a_fused_quantize_or_of_a_number_that_follows_the_length(device, planned, launches):
    def function(x):
        return x * len(x), tt.quantize(x.relu(), (1, 128))

    fused = tt.fuse(function, strict=True)
    for length in (136, 168, 200, 232):
        x = torch.randn(length, 320, device=device)
        scaled, quantized = fused(x)
        assert_identical(scaled, x * length)
        assert_same(quantized, reference(x.relu(), (1, 128)))
    assert len(planned) == 2 and len(launches) == 4  # its first number is no input yet


def test_a_class_keeps_the_parameters_that_fuse_was_given(device, planned, launches):
    fused = tt.fuse(lambda x: T(-x), TransposeParams(method="runs", tile_size1=16, chunks_per_thread=1), strict=True)
    for length in (137, 169, 201):
        assert_identical(fused(x := torch.randn(length, 320, device=device)), T(-x))
    assert len(planned) == 1 and [plan.params.tile_size1 for plan in launches] == [16] * 3


def test_an_overlap_that_only_the_longer_shape_has_is_seen(device, planned, launches):
    memory = random_bits([2 * 232 * 320], torch.float32, device)
    for rows in (136, 232):
        x, out = memory[: rows * 320].view(rows, 320), memory[136 * 320 :][: rows * 320].view(320, rows)
        expected = T(x)
        assert_identical(tt.transpose(x, out=out), expected)
    assert len(planned) == 1 and len(launches) == 2


@pytest.mark.long
def test_host_memory_is_flat_from_two_thousand_shapes_to_twenty_thousand(planning_only, planned):
    shapes = [(rows, columns) for rows in range(2112, 4096, 8) for columns in range(1056, 2048, 8)]
    random.Random(0).shuffle(shapes)

    def objects_after(some):
        for rows, columns in some:
            assert permute._planned(((rows, columns), (columns, 1), torch.float32, CPU, 0), (1, 0), False, None)
        gc.collect()
        return len(gc.get_objects())

    early = objects_after(shapes[:2000])
    assert objects_after(shapes[2000:20_000]) - early < 5000 and len(planned) < 100


def test_lengths_that_were_compiled_ahead_are_neither_planned_nor_replayed(planning_only, planned, monkeypatch):
    monkeypatch.setattr(Unlaunched, "launch", lambda *_: None, raising=False)
    lengths = list(range(1, 256))
    tt.compile_ahead(tt.transpose, [torch.empty(4096, 8, dtype=torch.bfloat16)], [*lengths, 576], dim=1)
    assert len(planned) > 16
    planned.clear()
    permute._planned.cache_clear()
    monkeypatch.setattr(shape_classes, "replay", replay := Mock())
    for length in (*random.Random(0).sample(lengths, len(lengths)), 576 + 128):
        tt.transpose(torch.empty(4096, length, dtype=torch.bfloat16))
    assert not planned and not replay.called


def test_compiling_ahead_leaves_the_classes_of_other_calls_alone(emulated, monkeypatch):
    tt.transpose(torch.empty(136, 320))
    monkeypatch.setattr(shape_classes, "replay", replay := Mock())
    tt.compile_ahead(tt.transpose, [torch.empty(8, 64)], [16])
    assert replay.call_count == 1


def test_the_oldest_classes_are_forgotten(planning_only, planned, monkeypatch):
    monkeypatch.setattr(shape_classes, "REMEMBERED_CLASSES", 2)
    classes, counts = shape_classes.ShapeClasses(TransposeParams(method="runs", tile_size2=256)), []  # rows are whole
    for rows in (129, 131, 133, 131, 133, 129, 131, 512, 129, 1024, 131):
        classes.call_for(CPU, permute._analyze, (((4096, rows), (rows, 1), torch.half, CPU, 0), None), (1, 0), False)
        counts.append(len(planned))
    assert counts == [1, 2, 3, 3, 3, 4, 5, 6, 7, 8, 9]


@pytest.mark.gpu
def test_threads_with_different_shapes_share_a_class(launches):
    def work(rows):
        x = torch.randn(rows, 320, device="cuda")
        return all(torch.equal(tt.transpose(x), x.T) for _ in range(200))

    assert work(136)
    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(work, (168, 200, 232)))
    assert len(set(map(id, launches))) == 1
