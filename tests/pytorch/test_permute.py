"""`permute`, `transpose` and `contiguous`."""

import pytest
import torch
from support import FP8, Guarded, T, assert_identical, random_bits

import tma_transpose as tt

DTYPES = [
    *(torch.uint8, torch.int8, torch.bool, FP8, torch.int16, torch.uint16, torch.float16, torch.bfloat16),
    *(torch.int32, torch.float32, torch.int64, torch.float64, torch.complex64, torch.complex128),
]
KINDS_OF_SHAPE = {
    "odd input pitch": ((768, 1001), (1, 0)),
    "odd output pitch": ((1001, 768), (1, 0)),
    "both odd": ((901, 903), (1, 0)),
    "short input rows": ((16, 1024, 7, 7), (0, 2, 3, 1)),
    "short output rows": ((16, 7, 7, 1024), (0, 3, 1, 2)),
    "to RGB pixels": ((4, 3, 256, 256), (0, 2, 3, 1)),
    "from RGB pixels": ((5, 224, 224, 3), (0, 3, 1, 2)),
    "head split": ((2, 300, 12, 128), (0, 2, 1, 3)),
    "rank 7": ((3, 4, 5, 6, 7, 8, 40), (6, 4, 2, 0, 5, 3, 1)),
    "identity": ((900, 901), (0, 1)),
    "0-d": ((), ()),
}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_is_bit_exact(dtype, device, launches):
    x = random_bits((3, 48, 80), dtype, device)
    assert_identical(tt.permute(x, (0, -1, -2)), x.mT.contiguous())
    assert len(launches) == 1


@pytest.mark.parametrize("kind", KINDS_OF_SHAPE)
def test_every_kind_of_shape(kind, device, launches):
    shape, dims = KINDS_OF_SHAPE[kind]
    dtypes = [torch.uint8, torch.bfloat16, torch.float32, torch.complex128] if device == "cuda" else [torch.bfloat16]
    for dtype in dtypes:
        x = random_bits(shape, dtype, device)
        assert_identical(found := tt.permute(x, dims), x.permute(dims).contiguous())
        assert found.data_ptr() != x.data_ptr()
    assert len(launches) == len(dtypes)


def test_transpose_and_contiguous(device, launches):
    x = torch.randn(2, 16, 6, 8, device=device)
    assert_identical(tt.transpose(x), x.mT.contiguous())
    assert_identical(tt.transpose(x, 1, -1), x.transpose(1, 3).contiguous())
    assert_identical(last := tt.contiguous(x, torch.channels_last), x.contiguous(memory_format=torch.channels_last))
    assert_identical(tt.contiguous(last), x)
    assert tt.contiguous(x) is x and tt.contiguous(last, torch.channels_last) is last and len(launches) == 4


def test_channels_last_is_no_view(device, launches):
    class Last(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: tt.contiguous(x, torch.channels_last))
        backward = staticmethod(lambda ctx, gradient: gradient)

    x = torch.randn(2, 16, 6, 8, device=device, requires_grad=True)
    Last.apply(x).relu_().sum().backward()
    assert torch.equal(x.grad, (x > 0).float()) and len(launches) == 1


@pytest.mark.parametrize("view", [torch.conj, torch._neg_view, lambda x: x[::2, 1::3], lambda x: x[:1].expand(9, -1)])
def test_lazy_strided_and_expanded_views(view, device, launches):
    x = view(torch.randn(24, 40, dtype=torch.complex64, device=device))
    assert torch.equal(tt.transpose(x), x.T) and len(launches) == 1


def test_out_leaves_its_surroundings_alone(device, launches):
    x, out = torch.randn(50, 70, device=device), Guarded((70, 50), torch.float32, device, (64, 1), 3)
    assert tt.transpose(x, out=out.tensor) is out.tensor and torch.equal(out.tensor, x.T) and len(launches) == 1
    out.assert_surroundings_untouched()


@pytest.mark.parametrize(("rows", "dtype"), [(3, torch.float16), (7, torch.uint8)])
def test_short_padded_rows(rows, dtype, device, launches):
    x = random_bits((rows, 2**20 if device == "cuda" else 100_000), dtype, device)
    assert_identical(tt.transpose(x, pad=True).contiguous(), x.T.contiguous())
    assert len(launches) == 1


def test_out_may_be_a_lazy_view(device, launches):
    x, out = torch.randn(2, 16, 16, dtype=torch.complex64, device=device)
    assert torch.equal(tt.transpose(x, out=out.conj()), x.T) and len(launches) == 1


@pytest.mark.parametrize("shift", [0, 100])
def test_out_may_overlap_the_input(shift, device, launches):
    memory = torch.randn(200 * 200 + shift, device=device)
    x, out = memory[: 200 * 200].view(200, 200), memory[shift:].view(200, 200)
    expected = x.T.contiguous()
    assert_identical(tt.transpose(x, out=out), expected)
    assert len(launches) == 1


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: tt.permute(x, (0, 0)), ValueError, "each of the tensor's 2 dimensions once"),
        (lambda x: tt.permute(x, (0, 2)), IndexError, "dimension 2 is out of range"),
        (lambda x: tt.permute([1], (0,)), TypeError, "must be a tensor"),
        (lambda x: tt.transpose(x.to_sparse()), ValueError, "sparse"),
        (lambda x: tt.transpose(x, out=x), ValueError, r"out has shape \(4, 6\)"),
        (lambda x: tt.transpose(x, out=x.T.double()), ValueError, "out has dtype"),
        (lambda x: tt.transpose(x, out=x.T.to("meta")), ValueError, "out has device"),
        (lambda x: tt.transpose(x, out=x.T.clone().requires_grad_()), ValueError, "out= has no gradient"),
        (lambda x: tt.transpose(x, out=x.T.clone(), pad=True), ValueError, "Give one of them"),
        (lambda x: tt.transpose(x, out=x[0, :4].expand(6, 4)), ValueError, "may share memory"),
        (lambda x: tt.transpose(x.requires_grad_(), out=x.new_empty(6, 4)), ValueError, "out= has no gradient"),
    ],
)
def test_bad_input_names_its_cause(call, error, message, device, launches):
    with pytest.raises(error, match=message):
        call(torch.zeros(4, 6, device=device))
    assert not launches


def test_out_counts_as_a_write(device, launches):
    weight, out = torch.ones(6, 4, device=device, requires_grad=True), torch.ones(6, 4, device=device)
    loss = (weight * out).sum()
    tt.transpose(torch.zeros(4, 6, device=device), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    assert len(launches) == 1


def test_gradients_of_negative_dims_also_in_a_batch(device, launches):
    x = torch.randn(2, 3, 5, device=device, requires_grad=True)
    found, given = tt.permute(x, (-1, 0, -2)), torch.randn(4, 5, 2, 3, device=device)
    assert_identical(torch.autograd.grad(found, x, given[0], retain_graph=True)[0], T(given[0], (1, 2, 0)))
    assert len(launches) == 2
    assert torch.equal(torch.autograd.grad(found, x, given, is_grads_batched=True)[0], given.permute(0, 2, 3, 1))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("permute", [(1, 0)]), ("transpose", []), ("contiguous", []), ("cast_transpose", [FP8]), ("quantize", ["row"])],
)
def test_another_librarys_array_is_told_the_way_in(name, arguments):
    with pytest.raises(TypeError, match=r"not ndarray\. torch\.from_dlpack"):
        getattr(tt, name)(torch.zeros(4, 6).numpy(), *arguments)


@pytest.mark.parametrize("pad", [False, True])
def test_gradients(pad, device, launches):
    x = torch.randn(2, 3, 5, dtype=torch.float64, device=device, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: tt.permute(x, (2, 0, 1), pad=pad), [x], check_forward_ad=True)
    assert torch.autograd.gradgradcheck(lambda x: tt.permute(x, (2, 0, 1), pad=pad), [x])
    assert launches


def test_opcheck(device, launches):
    x = torch.randn(8, 6, 16, device=device)
    for pad in (False, True):
        torch.library.opcheck(torch.ops.tma_transpose.permute, (x.clone().requires_grad_(), [0, 2, 1], pad))
    torch.library.opcheck(torch.ops.tma_transpose.permute_out, (x, [0, 2, 1], x.new_zeros(8, 16, 6)))
    assert launches


def test_under_torch_compile(device, launches):
    def model(x, out):
        tt.transpose(x.detach(), out=out)
        return tt.contiguous(tt.transpose(x + 1, pad=True) * 2, torch.channels_last)

    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    for size in (6, 10):
        x, out = (
            torch.randn(2, 8, size, 4, device=device, requires_grad=True),
            torch.empty(2, 8, 4, size, device=device),
        )
        launches.clear()
        found = compiled(x, out)
        assert_identical(found.detach(), ((x.detach() + 1).mT * 2).contiguous(memory_format=torch.channels_last))
        assert torch.equal(out, x.mT) and len(launches) == 3
        found.sum().backward()
        assert torch.equal(x.grad, torch.full_like(x, 2))


def test_autocast_and_vmap_change_nothing(device, launches):
    x = torch.randn(3, 16, 32, device=device)
    with torch.autocast(device):
        assert_identical(tt.transpose(x), x.mT.contiguous())
    assert len(launches) == 1 and torch.equal(torch.vmap(tt.transpose)(x), x.mT)


@pytest.mark.filterwarnings("error")
def test_cpu_tensors_go_through_pytorch_quietly(launches, fresh_frontends):
    x = torch.randn(5, 7)
    assert_identical(tt.transpose(x), x.T.contiguous())
    assert tt.transpose(x, pad=True).stride() == (8, 1)
    assert torch.equal(tt.transpose(x, out=torch.empty(7, 5)), x.T) and not launches


def test_packed_elements_move_as_whole_bytes_on_the_cpu_too(fresh_frontends):
    x = random_bits((6, 10), torch.uint8, "cpu")
    out = torch.empty(10, 6, dtype=torch.float4_e2m1fn_x2)
    for found in (tt.transpose(x.view(out.dtype)), tt.transpose(x.view(out.dtype), out=out)):
        assert found.dtype == out.dtype and torch.equal(found.view(torch.uint8), x.T)


def test_arrays_in_other_places_are_pointed_to_from_dlpack_too():
    x = torch.ones(4, 4)
    with pytest.raises(TypeError, match=r"out must be a tensor.*from_dlpack"):
        tt.transpose(x, out=x.numpy())
    with pytest.raises(TypeError, match=r"scale must be a tensor.*from_dlpack"):
        tt.cast_transpose(x, torch.float16, x.numpy())


def test_dims_may_be_an_iterator_also_where_pytorch_copies():
    x = torch.randn(4, 6)
    assert_identical(tt.permute(x, reversed(range(2)), out=torch.zeros(6, 4)), x.T.contiguous())


def test_a_sparse_gradient_passes_through(device, launches):
    x, given = torch.randn(4, 6, device=device, requires_grad=True), torch.randn(6, 4, device=device)
    (found,) = torch.autograd.grad(tt.transpose(x), x, given.to_sparse())
    assert torch.equal(found.to_dense(), given.T) and len(launches) == 1
