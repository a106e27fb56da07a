"""The formulas of docs/quantize.md in plain PyTorch, one block at a time, and values that break them."""

import math

import torch
from support import FP8, bits

import tma_transpose as tt

BLOCKS = ["tensor", "row", (1, 128), (128, 128), (1, 32)]
FLOAT_MAX = torch.finfo(torch.float32).max


def scale_and_factor(amax, largest, floor, power_of_two):
    """In float64, rounded to float32 after each step. For one product or quotient, that is float32's own result."""

    def rounded(value):
        return value.float().double()

    size = amax.double().maximum(rounded(torch.tensor(floor, dtype=torch.float64)))
    if not power_of_two:
        factor = rounded(torch.full_like(size, largest).div(size)).clamp(max=FLOAT_MAX)
        return factor.reciprocal().float(), factor.float()
    least = rounded(size * rounded(torch.tensor(1 / largest, dtype=torch.float64)))
    mantissa, exponent = least.clamp(min=2.0**-127).frexp()
    scale = torch.ldexp(torch.ones_like(least), exponent - (mantissa == 0.5).int()).where(least.isfinite(), least)
    return scale.float(), scale.reciprocal().float()


def one_layout(x, block, dtype, floor, power_of_two):
    lines, length = x.shape[-2:]
    down, across = {"tensor": (None, None), "row": (1, None)}.get(block, block)
    bands = [slice(None)] if down in (None, 1) else [slice(n, n + down) for n in range(0, lines, down)]
    pieces = [slice(None)] if across is None else [slice(n, n + across) for n in range(0, length, across)]
    largest, scaled = torch.finfo(dtype).max, torch.empty(x.shape)
    scales = torch.empty(*x.shape[:-2], lines if down == 1 else len(bands), len(pieces))
    for i, band in enumerate(bands):
        for j, piece in enumerate(pieces):
            sizes = torch.nn.functional.pad(x[..., band, piece].abs(), (0, 1, 0, int(down != 1)))  # never empty
            amax = sizes.amax(-1 if down == 1 else (-2, -1), keepdim=True)
            scale, factor = scale_and_factor(amax, largest, floor, power_of_two or block == (1, 32))
            scaled[..., band, piece] = x[..., band, piece] * factor
            scales[..., band if down == 1 else slice(i, i + 1), j : j + 1] = scale
    if block == (1, 32):
        scales = (scales.log2() + 127).nan_to_num(255, 255).to(torch.uint8).view(torch.float8_e8m0fnu)
    return scaled.clamp(-largest, largest).to(dtype), scales


def swizzled(scales):
    *batch, lines, length = scales.shape
    tiles_across = math.ceil(length / 4)
    r, c = torch.meshgrid(torch.arange(lines), torch.arange(length), indexing="ij")
    places = (r // 128 * tiles_across + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4
    flat = torch.zeros(*batch, math.ceil(lines / 128) * tiles_across * 512, dtype=torch.uint8)
    flat[..., places] = scales.view(torch.uint8)
    return flat.view(scales.dtype)


def reference(
    x, block, dtype=FP8, *, layouts="both", power_of_two=False, amax_floor=1e-12, pad_to=1, swizzle=False, offsets=None
):
    unpadded = x.shape[-2]
    x, found = torch.nn.functional.pad(x.detach().cpu().float(), (0, 0, 0, -x.shape[-2] % pad_to)), []
    for layout, turned in (("plain", lambda t: t), ("transposed", lambda t: t.mT)):
        if layouts not in ("both", layout):
            found += [None, None]
        elif offsets is not None and (block, layout) == ((1, 128), "transposed"):
            ends = [end for end in offsets.tolist() if end < unpadded]
            parts = [one_layout(part.mT, block, dtype, amax_floor, power_of_two) for part in x.tensor_split(ends)]
            found += [torch.cat([data.flatten() for data, _ in parts]), torch.cat([scale for _, scale in parts], 1)]
        elif offsets is None or (block != "tensor" and layout == "plain"):
            data, scale = one_layout(turned(x), block, dtype, amax_floor, power_of_two)
            found += [data, swizzled(scale) if swizzle else scale]
        else:
            data, scales, ends = torch.zeros(x.shape, dtype=dtype), [], offsets.tolist()
            for start, end in zip([0, *ends], ends, strict=False):
                part, scale = one_layout(turned(x[start:end]), block, dtype, amax_floor, power_of_two)
                data[start:end] = turned(part)
                scales.append(scale)
            found += [turned(data), torch.stack(scales)]
    return tt.Quantized(*found)


def assert_same(found, expected):
    """Bit for bit, but for which NaN."""
    assert type(found) is tt.Quantized
    for name, ours, wanted in zip(found._fields, found, expected, strict=True):
        assert (ours is None) == (wanted is None), name
        if ours is not None:
            assert (ours.shape, ours.dtype) == (wanted.shape, wanted.dtype), name
            assert "scale" in name or ours.is_contiguous(), name
            ours, wanted = ours.cpu(), wanted.cpu()
            differs = (bits(ours) != bits(wanted)).view(ours.numel(), ours.itemsize).any(-1).view(ours.shape)
            wrong = differs & ~(ours.float().isnan() & wanted.float().isnan())
            assert not wrong.any(), f"{name}: {int(wrong.sum())} differ, first at {wrong.nonzero()[0].tolist()}"


def awkward(shape, dtype, device="cpu", finite=False):
    """Lines of very different sizes, with patches of zeros and of subnormals, an outlier, a NaN and an infinity."""
    limits, (rows, columns) = torch.finfo(dtype), shape[-2:]
    x = torch.randn(shape) * torch.randn(rows, 1).mul(2).exp() * torch.randn(columns).exp()
    x = x.clamp(limits.min, limits.max)
    if x.numel():
        for factor in (0, limits.tiny / 64):
            row, column = (int(torch.randint(size, ())) // 32 * 32 for size in (rows, columns))
            patch = x[..., row : row + 160, column : column + 160]
            patch.copy_(
                torch.randn_like(patch) * factor * (torch.rand(()) < 0.5) + patch * (patch.numel() == x.numel())
            )
        for value in (limits.min, *(() if finite else (math.nan, -math.inf))):
            if torch.rand(()) < 0.5:
                x.view(-1)[torch.randint(x.numel(), ())] = value
    return x.to(dtype).to(device)
