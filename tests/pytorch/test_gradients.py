"""Under autograd a fused function runs fused, forward and backward."""

from functools import partial

import pytest
import torch
from samples import differing, operands, report
from support import T, agrees_with_eager
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import tma_transpose as tt
from tma_transpose.pytorch.fusing.recording.derivatives import DERIVATIVES

ACTIVATIONS = {
    "threshold_backward": [F.relu],
    "elu_backward": [F.selu, lambda x: F.elu(x * 1, 0.5, inplace=True)],
    "gelu_backward": [F.gelu, partial(F.gelu, approximate="tanh")],
    "softplus_backward": [partial(F.softplus, beta=2, threshold=5)],
}
for name in DERIVATIVES.keys() - ACTIVATIONS.keys():
    ACTIVATIONS[name] = [getattr(F, name.removesuffix("_backward"))]


def leaves(device, *shapes, dtype=torch.float64):
    return [torch.randn(shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes]


def gradients(function, inputs):
    result = function(*inputs)
    return torch.autograd.grad(result, inputs, torch.linspace(-1, 2, result.numel()).view(result.shape).to(result))


@pytest.mark.parametrize("name", sorted(DERIVATIVES))
def test_an_activations_gradient_is_eagers_from_one_kernel(name, device, launches):
    def function(x):
        return T(sum(activation(x * 3) for activation in ACTIVATIONS[name]))

    inputs = leaves(device, (24, 40))
    found = gradients(tt.fuse(function, strict=True), inputs)
    torch.testing.assert_close(found, gradients(function, inputs), rtol=1e-7, atol=1e-7)
    assert len(launches) == 2 and found[0].is_contiguous() and launches[1].problem.inputs[0].itemsize == 8


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_each_activations_gradient_is_eagers_on_special_values(dtype, launches):
    x, given = (one.cuda() for one in operands(dtype, 2))
    given, failures = given.nan_to_num().clamp(-9, 9), []
    for name, activation in ((name, one) for name, listed in ACTIVATIONS.items() for one in listed):
        runs = tt.fuse(lambda x, f=activation: f(x), strict=True), activation
        found, expected = (torch.autograd.grad(run(x.requires_grad_()), x, given)[0] for run in runs)
        is_exact = name.startswith(("threshold", "hard", "leaky")) or (
            name[:4] in ("sigm", "tanh") and dtype.itemsize == 2
        )
        wrong = differing(found, expected, 0 if is_exact else 8, 9 * (not is_exact), signed_zeros=False)
        failures += report(name, wrong, found, expected, [x, given])
    assert not failures and len(launches) >= 2 * len(ACTIVATIONS), "\n".join(failures)


WITH_A_COMPLEX_NUMBER = {
    "product": lambda x: x * (1 + 2j),
    "quotient": lambda x: x / (1 + 2j),
    "sum": lambda x: torch.add(x, x, alpha=1j) if x.is_complex() else x + 1j,
    "in place": lambda x: (x + 0j).mul_(1 + 2j),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
@pytest.mark.parametrize("name", WITH_A_COMPLEX_NUMBER)
def test_the_gradient_beside_a_complex_number_is_eagers(name, dtype, device, launches):
    def function(x):
        return T(torch.view_as_real(WITH_A_COMPLEX_NUMBER[name](x)), (1, 0, 2))

    inputs = leaves(device, (24, 40), dtype=dtype)
    torch.testing.assert_close(gradients(tt.fuse(function, strict=True), inputs), gradients(function, inputs))
    assert len(launches) == 2


def written_in_place(x, bias):
    y = x * bias
    y[1:3].mul_(x[:2]).tanh_()
    return T(y)


FUNCTIONS = {
    "swiglu": lambda x, bias: T(torch.mul(F.silu((x + bias)[:, :3]), x[:, 3:])),
    "moves": lambda x, bias: F.pad(torch.cat([x.roll(1, 1), x.flip(0)[::2] * bias]), (1, 0)).repeat(2, 1).T,
    "windows": lambda x, bias: x.unfold(1, 3, 1).exp() * bias[:3] + x.diagonal()[:3],
    "in place": written_in_place,
    "glu and a mask": lambda x, bias: T(F.glu((x * bias).index_put_((x > 1,), torch.tensor(1.0, dtype=x.dtype)))),
    "two results": lambda x, bias: (T(x.sin()), (x / (2 + bias.abs()))[1:], x.T, bias.detach().sign() * 0),
    "complex": lambda x, bias: torch.view_as_real(torch.complex(x, x * bias).mH.tanh()).abs() + 0,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_gradcheck(name, device, launches):
    assert torch.autograd.gradcheck(tt.fuse(FUNCTIONS[name], strict=True), leaves(device, (4, 6), (6,)))
    assert len({plan.kernel for plan in launches}) >= 2


def test_a_checkpoint_runs_it_again(device, launches):
    fused = tt.fuse(function := FUNCTIONS["swiglu"], strict=True)
    for _ in range(2):
        inputs = leaves(device, (16, 6), (6,))
        found = gradients(partial(checkpoint, fused, use_reentrant=False), inputs)
        torch.testing.assert_close(found, gradients(function, inputs))
    assert [plan.kernel for plan in launches].count(launches[0].kernel) == 4


def test_a_stepped_gradient_of_tiny_matrices_takes_a_kernel(emulated, launches):
    (x,), given = leaves(emulated, (9000, 3, 3)), torch.randn(9000, 3, 6, dtype=torch.float64)[..., ::2]
    assert torch.equal(torch.autograd.grad(tt.fuse(lambda x: T(x * 2), strict=True)(x), x, given)[0], given.mT * 2)
    assert [plan.params.method for plan in launches] == ["runs", "runs"]


def test_a_part_under_no_grad_or_detached_has_no_gradient_and_the_rest_has(device, launches):
    def function(x):
        with torch.no_grad():
            mask, fixed = x > 0, x * 2
        return T(x * mask * fixed + x.detach())

    inputs = leaves(device, (24, 40))
    torch.testing.assert_close(gradients(tt.fuse(function, strict=True), inputs), gradients(function, inputs))
    with torch.no_grad():
        assert not any(x.requires_grad for x in tt.fuse(lambda x: (x.detach(), T(x)), strict=True)(*inputs))
    with torch.inference_mode():
        assert torch.equal(tt.fuse(function, strict=True)(*inputs), function(*inputs))
    assert len(launches) == 4


WITH_NO_GRADIENT_FOR_H = {
    "detached": lambda x, h: (x.T + h.detach()).tanh(),
    "under no_grad": lambda x, h: x.T.sin() * torch.no_grad()(lambda h: h.exp())(h),
    "compared": lambda x, h: x.T.sin() * (h > 0),
    "for its dtype": lambda x, h: x.T.type_as(h).sin(),
}


@pytest.mark.parametrize("name", WITH_NO_GRADIENT_FOR_H)
def test_the_graph_of_an_input_with_no_gradient_is_left_alone(name, device, launches):
    def steps(function):
        h, found = start.tanh(), []
        for _ in range(2):
            (h := function(x, h)).sum().backward()
            found.append(x.grad)
            x.grad = None
        (first,) = torch.autograd.grad(function(x, h).sum(), x, create_graph=True)
        return *found, first, *torch.autograd.grad(first.sum(), x)

    (x, start), function = leaves(device, (24, 40), (40, 24)), WITH_NO_GRADIENT_FOR_H[name]
    torch.testing.assert_close(steps(tt.fuse(function, strict=True)), steps(function))
    assert start.grad is None and len(launches) >= 5


@pytest.mark.parametrize("name", [*FUNCTIONS, "unsaved inputs"])
def test_a_second_derivative_is_right(name, device, launches):
    function = FUNCTIONS.get(name, lambda x, bias: (T(x * 2 + bias).flatten(), tt.transpose(x)[1:]))
    fused, inputs = tt.fuse(function, strict=True), leaves(device, (4, 6), (6,))

    def first(run):
        results = [x for x in tree_leaves(run(*inputs)) if x.requires_grad]
        return torch.autograd.grad(sum(x.square().sum() for x in results), inputs, create_graph=True)

    torch.testing.assert_close(found := first(fused), expected := first(function))
    assert launches
    # On a GPU eager may reach the node of an in-place op on a view twice, so it must keep what that saved.
    reference = torch.autograd.grad(sum(g.square().sum() for g in expected), inputs, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(sum(g.square().sum() for g in found), inputs), reference)


def test_an_operation_with_no_derivative_fails_only_where_eagers_does(device):
    (x,) = leaves(device, (24, 40))
    with pytest.raises(tt.Unsupported, match="autograd cannot derive"):
        tt.fuse(lambda x: x // x, strict=True)(x)
    result = tt.fuse(lambda x: T(torch.floor_divide(x, x + 9)))(x)
    with pytest.raises(RuntimeError, match="not implemented"):
        result.sum().backward()


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, gradient: -gradient)


def through_a_buffer(x):
    out = torch.zeros(24, 40, dtype=torch.float64, device=x.device)
    out[:] = x
    return T(Reversed.apply(out))


@pytest.mark.parametrize("function", [Reversed.apply, lambda x: T(Reversed.apply(x + 1)), through_a_buffer])
def test_a_custom_backward_is_never_lost(function, device):
    (x,), fused = leaves(device, (24, 40)), tt.fuse(function)
    for _ in range(2):
        assert bool((torch.autograd.grad(fused(x).sum(), x)[0] == -1).all())
    assert torch.equal(tt.fuse(function, strict=True)(x.detach()), function(x))


class Replaced(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x, unread: x.clone())
    backward = staticmethod(lambda ctx, gradient: (None, gradient))


def test_nor_is_the_gradient_of_an_argument_that_it_never_reads(device):
    (unread,), x = leaves(device, (24, 40)), torch.randn(24, 40, dtype=torch.float64, device=device)
    fused = tt.fuse(lambda x, unread: T(Replaced.apply(x, unread) * 2))
    fused(x, unread.detach())
    assert bool((torch.autograd.grad(fused(x, unread).sum(), unread)[0] == 2).all())


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b, c: (a + b).view(8, 4) * 2,
        lambda a, b, c: (a.view(8, 4) + b.view(8, 4)) * 2,
        lambda a, b, c: c + (a + b)[0, :4] + (a + b).T,
        lambda a, b, c: a + c.T,
        lambda a, b, c: (a + c.T).T,
        lambda a, b, c: a.view(8, 4) + c,
    ],
)
def test_gradients_accumulate_in_memory_of_their_own(function, device, launches):
    fused, inputs = tt.fuse(function, strict=True), leaves(device, (4, 8), (4, 8), (8, 4))
    given = torch.ones_like(function(*inputs))
    once = torch.autograd.grad(function(*inputs), inputs, given.clone(), allow_unused=True)
    for _ in range(3):
        fused(*inputs).backward(given)
    torch.testing.assert_close([x.grad for x in inputs], [None if g is None else 3 * g for g in once])
    assert bool((given == 1).all()) and launches


def test_requires_grad_follows_a_write(device, launches):
    def function(x):
        y = torch.zeros(40, 24, dtype=x.dtype, device=x.device)
        seen.append(y.requires_grad)
        y[:] = x.T
        seen.append(y.requires_grad)
        return y

    seen, fused, (x,) = [], tt.fuse(function, strict=True), leaves(device, (24, 40))
    for argument in (x, x, x.detach()):
        fused(argument)
    assert seen == [False, True, False, True, False, False] and len(launches) == 3


AFTERWARDS = {
    "autograd's zeros": lambda f, x: torch.autograd.grad(f(x).sgn().sum(), x),
    "a sparse gradient": lambda f, x: torch.autograd.grad(f(x), x, torch.ones_like(x).T.contiguous().to_sparse()),
    "a batch of gradients": lambda f, x: torch.autograd.functional.jacobian(f, x, vectorize=True),
}


@pytest.mark.parametrize("name", AFTERWARDS)
def test_an_incoming_gradient_with_no_memory(name, device, launches):
    (x,), function = leaves(device, (4, 6)), lambda x: T(x * 2)
    torch.testing.assert_close(*(AFTERWARDS[name](f, x) for f in (tt.fuse(function, strict=True), function)))
    assert len(launches) == 1


def test_autograds_zeros_reach_no_kernel_by_their_address(device, launches):
    inputs, function = leaves(device, (24, 40)), lambda x: T(x.sgn() * x)
    torch.testing.assert_close(gradients(tt.fuse(function, strict=True), inputs), gradients(function, inputs))
    zeros = torch._efficientzerotensor((24, 40), device=device)
    results = tt.transpose(zeros), tt.cast_transpose(zeros, torch.half)[1], tt.quantize(zeros, "row").data_t.float()
    assert all(x.shape == (40, 24) and not x.any() for x in (*results, tt.fuse(T)(zeros) + 0))
    assert len(launches) >= 5


def test_it_may_take_a_gradient_itself_or_read_a_tensor_of_inference_mode(device, launches):
    x, weight = leaves(device, (24, 40), (40,))
    (found,) = tt.fuse(lambda y, x: torch.autograd.grad(y, x, x, materialize_grads=True))(x * 2, x)
    assert torch.equal(found, x * 2)
    with torch.inference_mode():
        frozen = x.clone()
    (found,) = torch.autograd.grad(tt.fuse(lambda x, w: T((x - 1) * w), strict=True)(frozen, weight).sum(), weight)
    torch.testing.assert_close(found, (x - 1).sum(0))
    assert len(launches) == 2


SEVERAL = {
    "apart": lambda x, z: (T(x.sin()), T(z.sin())),
    "one from the other": lambda x, z: (h := x * z, T(h.sin())),
    "one from a view of the other": lambda x, z: ((h := x * 2 + z)[:4], T(h[2:].sin())),
    "from one sum": lambda x, z: (T((h := x + 1) * h), T(h.tanh() * z)),
    "from one split": lambda x, z: [T(part * 2) for part in x.chunk(2)],
}


@pytest.mark.parametrize("name", SEVERAL)
def test_a_hook_on_a_result_sees_all_of_its_gradient(name, device, launches):
    def program(wrap):
        first, second = wrap(SEVERAL[name], strict=True)(*(inputs := leaves(device, (24, 40), (24, 40))))
        first.register_hook(lambda gradient: gradient * 7)
        first.retain_grad()
        (first.sum() + second.square().sum()).backward()
        return first.grad, [x.grad for x in inputs]

    assert agrees_with_eager(program, launches) >= 3


@pytest.mark.parametrize("name", ["apart", "from one sum", "from one split"])
def test_results_have_backward_passes_of_their_own(name, device, launches):
    def program(wrap):
        x, z = leaves(device, (24, 40), (24, 40))
        first, second = wrap(SEVERAL[name], strict=True)(x, Reversed.apply(z.exp()))
        first.sum().backward()
        assert z.grad is None
        second.sum().backward()
        return x.grad, z.grad

    assert agrees_with_eager(program, launches) >= 3


@pytest.mark.parametrize("name", SEVERAL)
def test_so_have_their_second_derivatives(name, device, launches):
    assert torch.autograd.gradgradcheck(tt.fuse(SEVERAL[name], strict=True), leaves(device, (6, 2), (6, 2)))
    assert launches


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_gradient_of_halves_has_eagers_bits(dtype, device, launches):
    def program(wrap):
        inputs = leaves(device, (24, 40), (24, 40), dtype=dtype)
        return gradients(wrap(lambda x, z: T((x * z - x).relu() * z * 0.3 + x * x)), inputs)

    assert agrees_with_eager(program, launches, rtol=0, atol=0) == 2


def test_contiguous_and_permute_give_a_gradient_its_inputs_layout(device, launches):
    x, given = leaves(device, (64, 128))[0].T, torch.randn(128, 64, dtype=torch.float64, device=device)
    for call, gradient, kernels in (
        (tt.contiguous, given, 2),
        (tt.contiguous, T(given).T, 1),
        (tt.transpose, T(given), 1),
    ):
        launches.clear()
        (found,) = torch.autograd.grad(call(x), x, gradient)
        assert torch.equal(found, given) and found.stride() == x.stride() and len(launches) == kernels


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
def test_it_stays_fused_while_anomalies_are_detected(device, launches):
    with torch.autograd.detect_anomaly():
        gradients(tt.fuse(lambda x: T(x.sin()), strict=True), leaves(device, (24, 40)))
        assert torch.is_anomaly_enabled() and len(launches) == 2
