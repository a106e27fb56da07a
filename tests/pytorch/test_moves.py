"""Each move is one kernel, with eager's bits and strides, and with whole vectors where it leaves them whole."""

import pytest
import torch
from einops import rearrange, repeat
from functions import as_on_a_gpu
from quantizing import assert_same, reference
from support import FP8, T, assert_identical, meta, plan_of, random_bits
from torch.nn import functional as F

import tma_transpose as tt
from tma_transpose.targets import survey


def rope(x):
    low, high = x.transpose(1, 2).chunk(2, -1)
    return torch.cat([high, low], -1)


def shifted_windows(x):
    return x.roll((-3, -3), (1, 2)).view(2, 2, 6, 2, 8, 32).transpose(2, 3).reshape(-1, 48, 32)


MOVES = {
    "cat": lambda x: T(torch.cat([x, x[:, 2:7], x[:, :0]], 1)),
    "cat along the inner axis": rope,
    "stack": lambda x: torch.stack(x.unbind(1)[:3], -1),
    "pad": lambda x: T(F.pad(x, (0, 0, 0, 8))),
    "pad and crop": lambda x: F.pad(x, (1, 2, -3, 1)),
    "a crop to nothing, and a pad": lambda x: torch.cat([F.pad(x[..., :1], (2, -1)), x], -1),
    "circular pad": lambda x: F.pad(x, (2, 2, 1, 1), "circular"),
    "reflecting pad": lambda x: T(F.pad(x, (3, 1, 0, 15), "reflect")),
    "replicating pad, and a crop": lambda x: F.pad(x, (40, -2, 1, 0, 2, 3), "replicate"),
    "a pad of a reflection": lambda x: F.pad(F.pad(x[0], (2, 2), "reflect"), (1, 0, 0, 1)),
    "tril": lambda x: T(x.tril(3)),
    "triu": lambda x: x.mT.triu(-5),
    "a triangle that is all, and one that is nothing": lambda x: torch.cat([x.tril(40), x.triu(40)]),
    "roll": shifted_windows,
    "flat roll": lambda x: x.roll(5),
    "flip": lambda x: T(x.flip(1, 3)),
    "rot90": lambda x: x.rot90(1, (1, 2)),
    "repeat": lambda x: T(x.repeat(2, 1, 1, 3, 1)),
    "repeat_interleave": lambda x: x.repeat_interleave(3, 1).transpose(1, 2).contiguous(),
    "unfold": lambda x: x.unfold(2, 4, 2).contiguous(),
    "diagonal": lambda x: x.diagonal(2, 1, 2).contiguous(),
    "pixel_shuffle": lambda x: F.pixel_shuffle(x, 2),
    "pixel_unshuffle": lambda x: F.pixel_unshuffle(x, 4),
    "channel_shuffle": lambda x: F.channel_shuffle(x, 3),
    "a reshape that copies": lambda x: T(x[0, 0, :15, :28].T.reshape(20, 21)),
    "a slice of such a reshape": lambda x: x.mT.reshape(-1)[5:530].clone(),
    "rearrange": lambda x: rearrange(x, "b c (h p) (w q) -> b (h w) (p q c)", p=4, q=8),
    "einops' repeat": lambda x: repeat(x, "b c h w -> b (h r) w c", r=2).contiguous(),
}


@pytest.mark.parametrize("name", MOVES)
def test_it_is_one_kernel_with_eagers_bits(name, device, launches):
    x = random_bits((2, 12, 16, 32), torch.bfloat16, device)
    assert_identical(tt.fuse(MOVES[name], strict=True)(x), MOVES[name](x.view(torch.int16)).view(x.dtype))
    assert len(launches) == 1


@pytest.mark.parametrize("name", ["flat roll", "pixel_shuffle", "pixel_unshuffle", "channel_shuffle"])
def test_a_gpu_does_not_keep_channels_last_through_these(name, device, launches):
    x = torch.randn(2, 12, 16, 32, device=device).contiguous(memory_format=torch.channels_last)
    expected = as_on_a_gpu(MOVES[name](x))
    assert_identical(tt.fuse(MOVES[name], strict=True)(x), expected)
    assert expected.is_contiguous() and len(launches) == 1


@pytest.mark.parametrize("groups", [1, 4])
def test_a_shuffle_that_moves_nothing_still_gives_a_new_tensor(groups, device, launches):
    x = torch.randn(2, 4, 16, device=device)
    before = x.clone()
    assert torch.equal(tt.fuse(lambda x: F.channel_shuffle(x, groups).relu_(), strict=True)(x), before.relu())
    assert torch.equal(x, before) and len(launches) == 1


@pytest.mark.parametrize("name", ["cat", "cat along the inner axis", "pad", "roll", "flip", "repeat"])
def test_a_move_that_leaves_vectors_whole_loads_them_whole(name):
    problem = plan_of(MOVES[name], [meta(2, 12, 16, 32, dtype=torch.bfloat16)]).problem
    loads = (operand for operand in problem.inputs if operand.role == "values")
    assert {abs(problem.vector_of(operand, operand.inner_axis, 8)) for operand in loads} == {8}


def test_moves_that_undo_each_other_leave_plain_strides():
    def function(x):
        return T(torch.cat([x + 1, x.flip(0)]).flip(0)[:512])

    plan = plan_of(function, [meta(512, 256)])
    assert plan.problem.program.is_copy and plan.params.method == "tma"


def test_shapes_share_a_kernel_with_a_window():
    kernels = {plan_of(lambda x: T(F.pad(x, (0, 0, 0, -len(x) % 128))), [meta(n, 512)]).kernel for n in (901, 1001)}
    assert len(kernels) == 1 and any(move.window for move in kernels.pop().moves)


def test_positions_past_32_bits(device, launches):
    x = torch.randn(40, 8, device=device)

    def function(x):
        return T(x.repeat(2**26 + 1, 1)[-70:-5])

    assert torch.equal(tt.fuse(function, strict=True)(x), x.repeat(2, 1)[-70:-5].T) and len(launches) == 1

    def padded(x):
        return T(F.pad(x, (0, 0, 2**29, 3))[-50:].flip(0))

    assert torch.equal(tt.fuse(padded, strict=True)(x), F.pad(x, (0, 0, 7, 3)).flip(0).T)

    def sparse(x):
        return T(F.pad(x, (0, 0, 2**29, 2**29))[:: 2**26])

    assert torch.equal(tt.fuse(sparse, strict=True)(x), F.pad(x[:1], (0, 0, 8, 8)).T)
    assert launches[-1].kernel.wide_indices


@pytest.mark.parametrize(
    "function",
    [
        lambda z: z.mH.resolve_conj().contiguous(),
        lambda z: T(z.conj().imag),
        lambda z: T(torch.view_as_real(z * z).flatten(-2)),
        lambda z: T(torch.view_as_complex(torch.view_as_real(z).flip(-1))),
        lambda z: (z + 1).mH,
        lambda z: T(torch.view_as_complex(torch.view_as_real(z).clone()).mul_(2j)),
        lambda z: (w := T(z)).imag[3:].neg_().is_complex() or w,
    ],
)
@pytest.mark.parametrize("is_lazy", [False, True])
def test_complex_numbers_and_their_parts(function, is_lazy, device, launches):
    z = torch.view_as_complex(torch.randint(-9, 9, (24, 40, 2), device=device).float())
    whole = (lambda z: function(z.resolve_conj())) if is_lazy else function
    found, expected = (run(z.conj() if is_lazy else z) for run in (tt.fuse(whole, strict=True), whole))
    assert torch.equal(found, expected) and len(launches) == 1
    assert (found.stride(), found.is_conj()) == (expected.stride(), expected.is_conj())


def test_an_fp8_pad_keeps_every_bit(device, launches):
    x = random_bits((30, 48), FP8, device)
    found = tt.fuse(lambda x: T(F.pad(x, (0, 0, 0, 2))), strict=True)(x)
    assert torch.equal(found.view(torch.uint8), F.pad(x.view(torch.uint8), (0, 0, 0, 2)).T) and len(launches) == 1


def test_moves_may_come_before_quantize(device, launches):
    def before(x):
        return torch.cat([x.flip(1), x[:7].roll(8, 1) * 2])

    x = torch.randn(130, 144, device=device).bfloat16()
    assert_same(tt.fuse(lambda x: tt.quantize(before(x), (1, 128)), strict=True)(x), reference(before(x), (1, 128)))
    assert launches.names == ["tma_transpose_quantize"]


def test_joins_of_joins_end_a_kernel_before_they_multiply():
    def butterflies(x):
        for stage in range(10):
            low, high = x.view(-1, 2, 2**stage).unbind(1)
            x = torch.stack([low + high, low - high], 1).view(x.shape)
        return x

    found = survey(butterflies, [meta(64, 1024)])
    assert 1 < len(found.kernels) <= 10 and not found.left_to_pytorch


WITH_GRADIENTS = {
    "nearest": lambda x: F.interpolate(x, scale_factor=(2, 3)),
    "nearest-exact": lambda x: F.interpolate(x[0], 50, mode="nearest-exact"),
    "nearest in three axes": lambda x: F.interpolate(x[None], (3, 12, 20)),
    "F.unfold": lambda x: F.unfold(x, (3, 2), (1, 2), (1, 2), (2, 1)),
    "F.unfold with no batch": lambda x: F.unfold(x[0], 2),
    "reflecting pad": lambda x: F.pad(x, (3, 1, 2, 5), "reflect"),
    "replicating pad": lambda x: F.pad(x[0], (2, 11), "replicate"),
    "tril": lambda x: x.tril(1),
    "triu in place": lambda x: (x * 2).triu_(),
}


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("name", WITH_GRADIENTS)
def test_it_has_eagers_layout_and_gradient(name, layout, device, launches):
    x = torch.randint(-9, 9, (2, 3, 6, 10), device=device).float().contiguous(memory_format=layout).requires_grad_()
    found, expected = (run(x) for run in (tt.fuse(WITH_GRADIENTS[name], strict=True), WITH_GRADIENTS[name]))
    assert_identical(found.detach(), (as_on_a_gpu(expected) if "pad" in name else expected).detach())
    assert len(launches) == 1
    weights = torch.randint_like(expected, 9)
    assert torch.equal(*(torch.autograd.grad(y, x, weights)[0] for y in (found, expected)))


@pytest.mark.parametrize("options", [{"scale_factor": 1.5}, {"size": 12 * 41}, {"scale_factor": 2.04}])
def test_an_interpolation_that_is_no_plain_repeat_is_left_to_pytorch(options, device):
    def function(x):
        return T(F.interpolate(x, **options))

    x = torch.randn(2, 8, 12, device=device)
    assert torch.equal(tt.fuse(function)(x), function(x))
    assert "not whole" in tt.explain(function, [x]).left_to_pytorch[0]
