"""Random functions of moves and pointwise operations, as source text, and the check of one against eager.

Their values are small integers, which every dtype holds and computes with exactly.
"""

import random
from dataclasses import dataclass
from math import prod

import torch
from support import Guarded
from torch.nn import functional as F

import tma_transpose as tt

DTYPES = [torch.float32, torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int16, torch.complex64]
SIZES = [1, 2, 2, 3, 4, 4, 5, 6, 8, 8, 12, 16, 16, 24, 32, 33, 64]
FOLDS = "reflect", "replicate"
MAX_ELEMENTS, MAX_VALUE = 40_000, 64


def as_on_a_gpu(x):
    """For the moves through which only a CPU keeps channels last."""
    return x.contiguous() if x.is_cpu else x


def lines_for(pick, a, b, shape):
    """Candidates for the next line, whose result is `{}`. Many do not suit these tensors, and eager weeds them out."""
    rank = max(len(shape), 1)
    dim, other = pick(range(-rank, rank)), pick(range(rank))
    size, small = (shape or (1,))[dim], pick([1, 2, 2, 3, 4])
    start, order = pick(range(size)), random.Random(pick(range(99))).sample(range(rank), rank)
    cut = "[" + ":, " * (dim % rank) + f"{start}:{pick(['', start + small, -1])}:{pick([1, 1, 1, 2, 3])}]"
    factor = pick([n for n in range(1, 65) if prod(shape) % n == 0])
    expressions = [
        *(f"{a}.permute({order})", f"{a}.transpose({dim}, {other})", f"{a}.movedim({dim}, {other})") * 2,
        *(f"{a}.contiguous()", f"{a}.clone()", f"{a}.mT.contiguous()", f"{a}.flatten({other})"),
        *(f"{a}.reshape({factor}, -1)", f"{a}.unflatten({dim}, ({small}, -1))", f"{a}.unsqueeze({dim})"),
        *(f"{a}{cut}", f"{a}.select({dim}, {start})", f"{a}.narrow({dim}, {start}, {small})"),
        *(
            f"{a}.chunk({small}, {dim})[-1]",
            f"{a}.split({small}, {dim})[{pick([0, 1])}]",
            f"{a}.unbind({dim})[{start}]",
        ),
        *(f"torch.cat([{a}, {b}], {dim})", f"torch.cat([{a}{cut}, -{a}, {a}], {dim})"),
        f"torch.stack([{a}, {b}], {dim})",
        f"F.pad({a}, {[pick([0, 0, 1, 2, 8, -1]) for _ in range(2 * pick([1, 2]))]}, value={pick([0, 3])})",
        f"as_on_a_gpu(F.pad({a}, {[pick([0, 1, 2]) for _ in range(2 * pick([1, 2]))]}, {pick(FOLDS)!r}))",
        *(f"as_on_a_gpu({a}.{pick(['tril', 'triu'])}({small - 2}))", f"F.unfold({a}, {small}, padding={small // 2})"),
        f"F.interpolate({a}, scale_factor={pick([2.0, 3.0])})",
        f"torch.stack([{pick([a, f'-{a}.flip({dim})', f'{a} * {b}'])} for _ in range({8 + small})], {dim})",
        f"torch.cat([*{a}.split({small}, {dim})[::-1], *[{a}] * 8], {dim})",
        f"as_on_a_gpu({a}.roll({pick([1, -3, 8])}, {dim}))",
        f"as_on_a_gpu({a}.roll(({small}, -4), ({dim}, {other})))",
        *(f"{a}.roll({start})", f"{a}.flip({dim})", f"{a}.flip({order[:2]})", f"{a}.rot90({small}, {order[:2]})"),
        f"{a}.repeat({[pick([1, 1, 2, 3]) for _ in range(rank + pick([0, 1]))]})",
        *(f"{a}.repeat_interleave({small}, {dim})", f"{a}[None].expand({small}, *{a}.shape)"),
        f"{a}.unfold({dim}, {small}, {pick([1, 2, 4])})",
        f"{a}.diagonal({pick([0, 1, -2])}, {dim}, {other})",
        *(f"as_on_a_gpu(F.pixel_shuffle({a}, 2))", f"as_on_a_gpu(F.pixel_unshuffle({a}, 2))"),
        # Where nothing moves, eager's GPU path returns its argument's memory, against its own schema.
        f"as_on_a_gpu(F.channel_shuffle({a}, 2))" + ".clone()" * (shape[1:2] == (2,)),
        *(f"{a}.mH", f"{a}.conj().resolve_conj()", f"{a}.imag", f"{a}.real"),
        *(f"torch.view_as_real({a})", f"torch.view_as_complex({a}.float().unflatten(-1, (-1, 2)).contiguous())"),
        *(f"{a} + {b}", f"{a} * {b}", f"{b} - {a}", f"torch.where({a} > 0, {a}, {b})", f"torch.maximum({a}, {b})") * 2,
        *(f"{a}.relu()", f"-{a}", f"{a} * {small}", f"{a}.clamp(-2, 3)", f"{a}.masked_fill({b} == 1, 2)"),
        *(f"{a}.to({pick(DTYPES[:-1])})", f"{a}.detach()", f"{a} + torch.ones_like({a})"),
        f"{a} + torch.arange({a}.shape[-1], device={a}.device) % 3",
    ]
    # A view of a temporary may be written too, so that its base changes.
    writes = [f"{a}.add_({small})", f"{a}.relu_()", f"{a}{cut}.neg_()", f"{a}{cut} = {small}", f"{a}.mul_({b} + 0)"]
    writes += [f"{a}{cut} = {b}{cut} + 0", f"{a}.copy_({b} + 0)", f"{a}.select({dim}, {start}).zero_()"]
    return [*(f"{{}} = {text}" for text in expressions), *writes]


@dataclass
class Function:
    source: str
    layouts: list  # each input's shape, dtype, order of axes, offset, and whether it requires a gradient
    seed: int

    def inputs(self, device):
        generator, found = torch.Generator().manual_seed(self.seed), []
        for shape, dtype, order, offset, requires_grad in self.layouts:
            strides = torch.empty_permuted(shape, order).stride()
            x = Guarded(shape, dtype, device, strides, offset).tensor.copy_(small_integers(shape, dtype, generator))
            found.append(x.detach().requires_grad_(requires_grad))
        return found

    def compiled(self):
        exec(self.source, names := {"torch": torch, "F": F, "as_on_a_gpu": as_on_a_gpu})
        return names["function"]


def small_integers(shape, dtype, generator):
    parts = torch.randint(-3, 4, (2, *shape), generator=generator).float()
    return (torch.complex(*parts) if dtype.is_complex else parts[0]).to(dtype)


def random_function(seed):
    generator = random.Random(seed)
    pick = generator.choice
    while prod(shape := [pick(SIZES) for _ in range(pick([1, 2, 2, 2, 3, 3, 4, 4]))]) > MAX_ELEMENTS // 4:
        pass
    dtype, has_gradients, layouts = pick(DTYPES), generator.random() < 0.4, []
    for own in [shape, pick([shape, shape, shape[-1:], [*shape[:-1], 1]])][: pick([1, 2])]:
        order = pick([range(len(own)), range(len(own)), generator.sample(range(len(own)), len(own))])
        layouts.append((own, dtype, list(order), pick([0, 0, 0, 1, 4]), has_gradients and dtype != torch.int16))
        dtype = pick([dtype, dtype, pick(DTYPES)])
    names, body = [f"x{n}" for n in range(len(layouts))], []

    def returning(lines, results):
        text = "".join(f"    {line}\n" for line in [*lines, f"return [{', '.join(results)}]"])
        return Function(f"def function({', '.join(names[: len(layouts)])}):\n{text}", layouts, seed)

    values, length = returning([], names).inputs("cpu"), pick(range(2, 9))
    while len(body) < length:
        a = pick([len(names) - 1] * 3 + [pick(range(len(names)))])
        line = pick(lines_for(pick, names[a], pick(names), tuple(values[a].shape)))
        wider = [*names, f"x{len(names)}"] if "{}" in line else names
        if found := _values_if_sound(returning([*body, line.format(wider[-1])], wider)):
            body, names, values = [*body, line.format(wider[-1])], wider, found
    last = pick(["{}", "{}.contiguous()", "{}.transpose(0, -1).contiguous()"]).format(names[-1])
    return returning(body, [last, *generator.sample(names, min(pick([0, 0, 1, 2]), len(names)))])


def _values_if_sound(function):
    """Eager runs it and its backward pass, leaves its inputs alone, and stays among the small integers."""
    inputs = function.inputs("cpu")
    versions = [x._version for x in inputs]
    try:
        values = function.compiled()(*inputs)
        gradients = [x for x in _gradients(values, inputs, 0) if x is not None]
    except (RuntimeError, IndexError, TypeError):
        return None
    is_small = all(
        0 < x.numel() <= MAX_ELEMENTS and x.dim() < 7 and x.abs().max() <= MAX_VALUE for x in values + gradients
    )
    return values if is_small and versions == [x._version for x in inputs] else None


def _gradients(results, inputs, seed):
    generator = torch.Generator().manual_seed(seed)
    outputs, leaves = ([x for x in tensors if x.requires_grad] for tensors in (results, inputs))
    given = [small_integers(x.shape, x.dtype, generator).to(x.device) for x in outputs]
    return torch.autograd.grad(outputs, leaves, given, allow_unused=True) if outputs else ()


def facts_of(results, inputs):
    def memory(x):
        return x.untyped_storage().data_ptr()

    return [
        {
            "shape": x.shape,
            "dtype": x.dtype,
            "strides": [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1],
            "flags": (x.requires_grad, x.is_conj(), x.is_neg()),
            "shares memory with": [memory(x) == memory(other) for other in (*inputs, *results)],
        }
        for x in results
    ]


def check_function(function, device):
    """Raises Unsupported where `fuse` refuses it."""
    inputs = function.inputs(device)
    try:
        expected = function.compiled()(*inputs)
        gradients = _gradients(expected, inputs, 1)
    except RuntimeError as error:  # on a GPU, eager's channel_shuffle takes only tensors that it can view
        assert device == "cuda" and "channel_shuffle" in function.source and "view size" in str(error)
        return
    found = tt.fuse(function.compiled(), strict=True)(*inputs)
    assert facts_of(found, inputs) == facts_of(expected, inputs)
    assert all(torch.equal(a, b) for a, b in zip(found, expected, strict=True))
    for a, b in zip(_gradients(found, inputs, 1), gradients, strict=True):
        assert a is b is None or torch.allclose(a, b, rtol=2e-2, atol=0.5 * (b.itemsize == 2))  # sums of halves round
