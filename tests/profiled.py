"""Programs for Nsight Compute and compute-sanitizer to watch: python tests/profiled.py banks|families ours|flag"""

import sys
from dataclasses import replace
from functools import partial

import torch
from quantizing import BLOCKS
from support import CONFLICTED, FP8, ONE_OF_EACH_SIZE, SETTINGS, T
from torch.nn.functional import pad

import tma_transpose as tt
from tma_transpose.ir.recipes import Recipe
from tma_transpose.planning.params import TransposeParams
from tma_transpose.pytorch.quantize import quantize_by
from tma_transpose.runtime.call import Call
from tma_transpose.targets import analyze_target, flag_renderer, renderer_of

# Whole tiles, so that every block makes the same accesses.
BANK_SHAPE = (512, 512)
BANK_REPEATS = 3
BANK_CASES = [
    *((dtype, SETTINGS[name]) for dtype in ONE_OF_EACH_SIZE for name in ("FTF", "TFT")),
    (torch.bfloat16, SETTINGS["TTT"]),
    (torch.float32, SETTINGS["FTT"]),
    *((dtype, params) for dtype, params, _ in CONFLICTED),
    *((dtype, {"method": "runs", "use_tma_load": True}) for dtype in (torch.bfloat16, torch.float32)),
]


def fused(x, y, bias):
    total = x + y + bias
    return [T(total), total.to(FP8)]


def rolled(x):
    return T(torch.cat([x.flip(1), x[:56].roll(8, 0)]))


def bordered(x):
    return T(pad(x, (1, 1, 4, 4)))


def with_a_residual(x, residual):
    return T(x.roll(5, 0) + residual)


def interleaved(x):
    return T(torch.stack([x[:, 0::2] - x[:, 1::2], x[:, 1::2]], -1).flatten(1))


def reflected(x):
    return T(pad(x[None], (2, 3, 4, 4), "reflect")[0].tril(9))


def flipped_to_nchw(x):
    return T(x.flip(1), (0, 3, 1, 2))


def flipped_heads(x):
    return T(x.flip(2), (0, 2, 1, 3))


def images_to_nchw(x):
    return T(pad(x.flip(0), (0, 0, 0, 0, 2, 2)), (0, 3, 1, 2))


def batches_to_nchw(*parts):
    return T(torch.cat(parts), (0, 3, 1, 2))


def joined(*parts):
    return T(torch.cat(parts, 1))


def joined_and_quantized(*parts):
    return tt.quantize(torch.cat(parts, 1), (1, 128))


def gathered(x, index):
    return T(x[index] * 2)


def gathered_and_quantized(x, index, **options):
    return tt.quantize(torch.where(index[:, None] >= 0, x[index], 0), **options)


def halves_and_quantized(x, y, z):
    return tt.quantize(torch.cat([x * y + z, x - y * z], 1), (1, 128))


def with_gaps(x, offsets):
    return quantize_by(x, Recipe("row", "float8_e4m3fn", pad_to=16, gap=16), 0.0, offsets)


def grouped(block, x, offsets):
    return tt.quantize(x, block, pad_to=16, offsets=offsets)


def delayed(x, amax):
    return tt.cast_transpose(x, FP8, amax=amax)


def bank_calls(device):
    for dtype, params in BANK_CASES:
        yield T, [torch.zeros(BANK_SHAPE, device=device).to(dtype)], params
    for body, shape in ((joined, BANK_SHAPE), (interleaved, BANK_SHAPE), (bordered, (504, 510))):
        for dtype in (torch.uint8, torch.bfloat16, torch.float32):
            x = torch.zeros(shape, device=device, dtype=dtype)
            yield body, [x, x.clone()] if body is joined else [x], {"method": "runs"}
    for block, dtype in (((1, 128), torch.bfloat16), ((1, 32), torch.float32), ((128, 128), torch.float16)):
        yield partial(tt.quantize, block=block), [torch.zeros(BANK_SHAPE, device=device, dtype=dtype)], {}
    x = torch.zeros(2, 512, 512, device=device, dtype=torch.bfloat16)
    yield partial(T, dims=(2, 1, 0)), [x], {"method": "runs", "tile_size1": 64, "tile_size2": 64}
    yield T, [x[0, :208].clone()], {"method": "runs", "tile_size1": 256, "tile_size2": 64, "lanes_along_free_side": 4}
    yield halves_and_quantized, [x.view(-1, 64).clone() for _ in range(3)], {}
    for dtype in (torch.uint8, torch.bfloat16):
        images = torch.zeros(2, 32, 64, 64, 3, device=device, dtype=dtype)
        yield batches_to_nchw, [one.clone() for one in images], {"method": "runs"}
        heads = torch.zeros(256, 3, 32, 32, device=device, dtype=dtype)
        yield flipped_heads, [heads], {"method": "runs", "tile_size1": 256, "tile_size2": 256}
        # Shifted runs. With the halo, the rows fill whole tiles.
        x = torch.zeros(8192 + 1 - 32 // dtype.itemsize, 128, device=device, dtype=dtype)
        yield T, [x], {"method": "runs", "tile_size1": 128, "tile_size2": 64}


def family_calls(device):
    """Each way of moving an operand, on partial tiles."""

    def tensors(*shapes, dtype=torch.bfloat16):
        return [torch.ones(shape, device=device).to(dtype) for shape in shapes]

    for params in (*SETTINGS.values(), {"method": "registers"}, {"tile_size2": 16}, {"tile_size2": 128}):
        yield T, tensors((2, 200, 144)), params
        yield fused, tensors((200, 144), (200, 144), (1, 144)), params
    for shape in ((201, 144), (200, 147), (201, 147)):
        yield fused, tensors(shape, shape, (1, shape[1])), {}
    for shape in ((201, 147), (5, 49, 200), (5, 200, 49), (2, 1001, 3), (2, 3, 1001)):
        for dtype, bulk in ((FP8, False), (torch.bfloat16, True), (torch.float64, False)):
            yield T, tensors(shape, dtype=dtype), {"method": "runs", "use_tma_load": bulk}
    for bulk in (False, True):
        yield fused, tensors((201, 147), (201, 147), (1, 147)), {"method": "runs", "use_tma_load": bulk}
    # Windows: bounds, quotients, ramps, parts, stepped vectors, and both kinds of table.
    for method in ("tma", "registers", "runs"):
        for body in (rolled, bordered, interleaved, reflected):
            yield body, tensors((200, 144)), {"method": method}
        for widths in ([24] * 9, range(8, 96, 8)):
            yield joined, tensors(*((200, width) for width in widths)), {"method": method}
    for shape in ((201, 147), (201, 515)):
        yield bordered, tensors(shape, dtype=torch.uint8), {"method": "runs"}
    yield with_a_residual, tensors((201, 144), (201, 144), dtype=torch.uint8), {"method": "runs", "tile_size1": 64}
    for widths in ([136, 72], [24] * 9, range(3, 14)):
        yield joined_and_quantized, tensors(*((200, width) for width in widths)), {}
    yield delayed, [*tensors((201, 147)), torch.zeros((), device=device)], {"method": "runs"}
    # Stored runs over several axes, whole rows with both ends cut, and 16-byte elements.
    for shape, dims in (((5, 3, 7, 40), (3, 2, 1, 0)), ((33, 9, 200), (2, 1, 0)), ((9, 70, 8), (1, 0, 2))):
        for dtype, run in ((FP8, 32), (torch.bfloat16, 128)):
            yield partial(T, dims=dims), tensors(shape, dtype=dtype), {"method": "runs", "tile_size1": run}
    for block, shape in zip(BLOCKS * 2, [(2, 200, 144)] * 5 + [(131, 261)] * 5, strict=True):
        yield partial(tt.quantize, block=block, swizzle=block == (1, 32) and len(shape) == 2), tensors(shape), {}
    disorder = torch.tensor([90, -5, 2**31 - 1, 7, 130, -(2**31), 999], dtype=torch.int32, device=device)
    for block in ("tensor", "row"):
        yield partial(grouped, block), [*tensors((261, 131)), disorder], {}
    yield with_gaps, [*tensors((261, 131)), disorder], {}
    yield partial(grouped, (1, 128)), [*tensors((261, 131)), disorder.new_tensor([0, 128, 261])], {}
    yield halves_and_quantized, tensors(*[(141, 64)] * 3), {}
    for block, shape in (("row", (37, 136)), ("row", (3, 4104)), ((1, 128), (49, 648))):
        yield partial(tt.quantize, block=block, layouts="plain", pad_to=6), tensors(shape), {}
    rows = [*tensors((40, 144)), torch.arange(-1, 199, device=device) % 41 - 1]
    for method in ("tma", "registers", "runs"):
        yield gathered, rows, {"method": method}
    for options in ({"block": (1, 128)}, {"block": "row", "layouts": "plain"}):
        yield partial(gathered_and_quantized, **options), rows, {}
    # Skews along an outer axis, and idle lanes.
    yield partial(T, dims=(2, 1, 0)), tensors((2, 135, 64)), {"method": "runs", "tile_size1": 64, "tile_size2": 64}
    yield T, tensors((301, 40)), {"method": "runs", "tile_size1": 80, "lanes_along_free_side": 4}
    yield flipped_to_nchw, tensors((9, 12, 7, 16)), {"method": "runs", "tile_size1": 2048, "tile_size2": 2048}
    # Short rows that stay innermost are gathered as vectors, also where they start off a vector's bound.
    yield flipped_heads, tensors((5, 3, 33, 32), dtype=torch.uint8), {"method": "runs"}
    yield partial(T, dims=(1, 0, 2)), [tensors((9, 70, 19))[0][..., 3:]], {"method": "runs", "tile_size1": 256}
    # Channels and pixels as one axis, with a halo.
    yield images_to_nchw, tensors((3, 7, 24, 3)), {"method": "runs", "tile_size1": 64, "elements_per_chunk": 8}
    yield delayed, [*tensors((200, 144)), torch.zeros((), device=device)], {}


def alone_on_an_sm(plan):
    """The same kernel. The counters also count a block's clashes with its neighbours' transfers, which vary by run."""
    return replace(plan, params=replace(plan.params, resident_blocks=1))


PROGRAMS = {"banks": bank_calls, "families": family_calls}

if __name__ == "__main__":
    calls = list(PROGRAMS[sys.argv[1]]("cuda"))
    analyses = [analyze_target(body, inputs) for body, inputs, _ in calls]  # which runs each body, and so may launch
    for (body, inputs, params), (analysis, arguments) in zip(calls, analyses, strict=True):
        renderer = flag_renderer() if sys.argv[2] == "flag" else renderer_of(body)
        call = Call(analysis, inputs[0].device, TransposeParams(**params), renderer)
        if sys.argv[1] == "banks":
            call = Call(analysis, call.device, renderer=renderer, plan=alone_on_an_sm(call.plan))
        for _ in range(BANK_REPEATS if sys.argv[1] == "banks" else 1):
            call(arguments)
    torch.cuda.synchronize()
    print(f"launched {len(calls)} kernels")
