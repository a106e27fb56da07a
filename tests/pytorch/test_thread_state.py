"""The state of the calling thread, as in an operator's body, where parts of PyTorch's dispatcher are off."""

import itertools
from types import FunctionType

import pytest
import torch
from functions import facts_of
from support import FP8, T
from torch.utils._mode_utils import no_dispatch

import tma_transpose as tt

NAMES = (f"tma_transpose_tests::op{n}" for n in itertools.count())


def in_a_custom_op(work):
    def body(x: torch.Tensor) -> None:
        work()

    torch.library.custom_op(next(NAMES), body, mutates_args=())(torch.ones(1))


def in_a_mutating_op(work):
    def body(x: torch.Tensor) -> None:
        work()

    torch.library.custom_op(next(NAMES), body, mutates_args=["x"])(torch.ones(1))


def in_a_subclass(work):
    class Wrapper(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
            work()
            return torch.ones(1)

    torch.Tensor._make_wrapper_subclass(Wrapper, (1,)).neg()


def without_python_dispatch(work):
    with no_dispatch():
        work()


def in_inference_mode(work):
    with torch.inference_mode(), torch.enable_grad():
        work()


def written_through_a_view(x):
    y = T(x)
    y[2:9].mul_(3)
    return y[1:]


def never_followed(function):
    """Fused functions of the same code share their graphs, so another test's would serve."""
    return FunctionType(function.__code__.replace(), function.__globals__)


PLACES = [in_a_custom_op, in_a_mutating_op, in_a_subclass, without_python_dispatch, in_inference_mode]
FUNCTIONS = {
    "contiguous": lambda x: T(x) * 2,
    "reshape": lambda x: x.T.reshape(-1) + 1,
    "to": lambda x: T(x.double()) + 1,
    "constant": lambda x: T(x * torch.arange(x.shape[1], device=x.device).float()),
    "conjugate": lambda x: T(torch.complex(x, x * 2).conj() * 1j).imag,
    "written through a view": written_through_a_view,
}


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("place", PLACES)
def test_a_function_that_is_first_called_there_is_right_there_and_afterwards(
    place, name, requires_grad, device, launches
):
    function, x = FUNCTIONS[name], torch.randint(-3, 4, (24, 40), device=device).float().requires_grad_(requires_grad)
    fused, inside = tt.fuse(never_followed(function), strict=True), []
    place(lambda: inside.extend([fused(x), x * 2]))
    assert len(launches) == 1 and inside[0].requires_grad == inside[1].requires_grad
    found, expected = fused(x), function(x)
    assert torch.equal(inside[0], expected) and torch.equal(found, expected) and len(launches) == 2
    assert facts_of([found], [x]) == facts_of([expected], [x])
    if requires_grad:
        assert torch.equal(*(torch.autograd.grad(y, x, expected.detach())[0] for y in (found, expected)))


@pytest.mark.parametrize("place", PLACES)
def test_so_are_the_plain_calls(place, device, launches):
    x, inside = torch.randn(128, 256, device=device), []
    place(lambda: inside.extend([tt.transpose(x), tt.cast_transpose(x, FP8, 2.0)[1].float()]))
    torch.testing.assert_close(inside, [T(x), T((x * 2).to(FP8).float())], rtol=0, atol=0)
    assert len(launches) == 2


@pytest.mark.parametrize("place", PLACES)
def test_a_transpose_has_a_gradient_where_eagers_has(place, device, launches):
    x, inside = torch.randn(128, 256, device=device, requires_grad=True), []
    place(lambda: inside.extend([tt.transpose(x), x * 2]))
    assert torch.equal(inside[0], T(x)) and inside[0].requires_grad == inside[1].requires_grad and len(launches) == 1


def under_a_default_device(work):
    with torch.device("meta"):
        work()


def with_no_hooks(work):
    with torch.autograd.graph.disable_saved_tensors_hooks("they are off"):
        work()


def under_a_default_dtype(work):
    torch.set_default_dtype(torch.bfloat16)
    try:
        work()
    finally:
        torch.set_default_dtype(torch.float32)


def weighted(x):
    return T(x.relu() / 4 * torch.linspace(0, 1000, 40, device=x.device))


@pytest.mark.filterwarnings("ignore:.*runs eagerly.*they are off")
@pytest.mark.parametrize("place", [under_a_default_device, with_no_hooks, under_a_default_dtype])
def test_a_setting_holds_for_its_own_call_and_that_ones_gradient(place, device, launches):
    x, fused, inside = torch.randn(24, 40, device=device, requires_grad=True), tt.fuse(never_followed(weighted)), []
    place(lambda: inside.extend([fused(x), weighted(x)]))
    for results, create_graph in itertools.product((inside, None), (False, True)):
        launches.clear()
        results = results or [fused(x), weighted(x)]
        torch.testing.assert_close(*results)
        found = [torch.autograd.grad(y.sum(), x, retain_graph=True, create_graph=create_graph) for y in results]
        torch.testing.assert_close(*found)
        assert launches or results is inside


@pytest.mark.parametrize("place", [*PLACES, under_a_default_device, with_no_hooks, under_a_default_dtype])
def test_a_backward_pass_that_is_recorded_there_is_right(place, device, launches):
    """A sum gives its gradient a layout that the forward pass has not foreseen."""
    x, found = torch.randn(24, 40, device=device, requires_grad=True), []
    losses = [function(x).sum() for function in (tt.fuse(weighted, strict=True), weighted)]
    place(lambda: found.extend(torch.autograd.grad(loss, x) for loss in losses))
    torch.testing.assert_close(*found)
    assert len(launches) == 2


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("function", [weighted, written_through_a_view])
def test_compiled_autograd_runs_the_fused_backward_pass(function, device, launches):
    x, fused = torch.randn(24, 40, device=device, requires_grad=True), tt.fuse(function, strict=True)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        fused(x).sum().backward()
    torch.testing.assert_close(x.grad, *torch.autograd.grad(function(x).sum(), x))
    assert len(launches) == 2


def test_enable_grad_under_inference_mode_gives_no_gradient(device, launches):
    def function(x):
        with torch.enable_grad():
            y = x * 2
            is_tracked = y.requires_grad
        return T(y + (1 if is_tracked or y.requires_grad else 2))

    x, fused = torch.randn(24, 40, device=device, requires_grad=True), tt.fuse(function)
    for mode in (torch.no_grad, torch.inference_mode, torch.no_grad):
        with mode():
            assert torch.equal(fused(x), function(x))
    assert torch.equal(tt.fuse(torch.inference_mode()(function))(x), torch.inference_mode()(function)(x))
    assert launches
