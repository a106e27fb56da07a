"""Values that break arithmetic, and the comparison with eager that docs/interface.md promises."""

import math

import torch
from support import random_bits

from tma_transpose.ir.dtypes import DTYPES, REAL_PARTS
from tma_transpose.runtime.signature import dtype_name

ALL_DTYPES = [getattr(torch, name) for name in DTYPES]
COLUMNS = 64


def is_inexact(dtype):
    return dtype.is_floating_point or dtype.is_complex


def part_of(dtype):
    return getattr(torch, REAL_PARTS.get(dtype_name(dtype), dtype_name(dtype)))


def special_values(dtype):
    if dtype == torch.bool:
        return torch.tensor([False, True])
    if not is_inexact(dtype):
        low, high, bits = (getattr(torch.iinfo(dtype), name) for name in ("min", "max", "bits"))
        listed = [0, 1, 2, 3, 7, -1, -2, -7, bits - 1, bits, 2**24 + 1, 2**53 + 1, low, low + 1, high - 1, high]
        return torch.tensor([n for n in listed if low <= n <= high], dtype=dtype)
    limits = torch.finfo(dtype)
    sizes = [
        0,
        limits.tiny * limits.eps,
        limits.tiny / 2,
        limits.tiny,
        0.1,
        0.5,
        1,
        1.5,
        2,
        2.5,
        3,
        20,
        89,
        300,
        limits.max,
    ]
    return torch.tensor(
        [math.nan, *(sign * n for n in (*sizes, math.inf) for sign in (1, -1))], dtype=torch.float64
    ).to(dtype)


def operands(dtype, count=3, rows=48):
    """Every pair of special values, then random ones: of every size, and of the sizes that models have."""
    if dtype.is_complex:
        parts = operands(part_of(dtype), 2, rows)
        whole = torch.view_as_complex(torch.stack(parts, -1)).flatten()
        return [whole.roll(37 * place).view(rows, COLUMNS) for place in range(count)]
    specials, length = special_values(dtype), rows * COLUMNS
    pairs = torch.cartesian_prod(*[torch.arange(len(specials))] * 2)
    found = []
    for place in range(count):
        ordinary = (torch.randn(length) * (4 if is_inexact(dtype) else 20)).to(
            dtype if is_inexact(dtype) else torch.int64
        )
        chosen = pairs[:, place] if place < 2 else torch.randint(len(specials), (len(pairs),))
        pieces = [
            specials.view(torch.uint8).view(len(specials), -1)[chosen],
            random_bits((500,), dtype, "cpu"),
            ordinary.to(dtype),
        ]
        raw = torch.cat([piece.view(torch.uint8).flatten() for piece in pieces])
        found.append(raw.view(dtype)[:length].view(rows, COLUMNS))
    return found


def saturated(x, dtype):
    """Eager's cast, except that fp8 saturates."""
    if dtype.is_floating_point and dtype.itemsize == 1 and dtype != torch.float8_e8m0fnu:
        x = (x.real if x.is_complex() else x).float().clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    elif dtype == torch.float8_e8m0fnu:  # torch 2.11 rounds these subnormals up, and 2.16 to the nearest
        x = (x.real if x.is_complex() else x).float()
        x = x.masked_fill(x.abs() < 1.5 * 2.0**-127, 0)
    return x.to(dtype)


def differing(found, expected, ulps=0, floor=0.0, signed_zeros=True):
    """A mask. Infinities, NaNs and zeros' signs must agree. Other floats may differ by `ulps` of max(size, floor)."""
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    if not is_inexact(found.dtype):
        return found != expected
    limits, wide = torch.finfo(found.dtype), torch.complex128 if found.is_complex() else torch.float64
    found, expected = found.to(wide), expected.to(wide)
    size = expected.abs().clamp(max(floor, limits.tiny), limits.max)
    if found.is_complex():
        found, expected, size = torch.view_as_real(found), torch.view_as_real(expected), size[..., None]
    is_close = (found == expected) | ((found - expected).abs() <= ulps * limits.eps * size)
    if signed_zeros:
        is_close &= (found != 0) | (expected != 0) | (found.signbit() == expected.signbit())
    wrong = ~(is_close | (found.isnan() & expected.isnan()))
    return wrong.any(-1) if wide.is_complex else wrong


def report(name, wrong, found, expected, inputs):
    """A line for a failure's message, or nothing."""
    if not wrong.any():
        return []
    places = wrong.nonzero()[[0, int(wrong.sum()) // 2, -1]].tolist()
    shown = [([x[i, j].item() for x in inputs], found[i, j].item(), expected[i, j].item()) for i, j in places]
    return [f"{name}: {int(wrong.sum())} differ; (inputs, found, eager): {shown}"]
