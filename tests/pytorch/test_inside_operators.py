"""An operator's body runs with parts of PyTorch's dispatcher off. Neither it nor a later call may notice."""

import itertools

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
    with torch.inference_mode():
        work()


def written_through_a_view(x):
    y = T(x)
    y[2:9].mul_(3)
    return y[1:]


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
    fused, inside = tt.fuse(function, strict=True), []
    place(lambda: inside.append(fused(x)))
    assert len(launches) == 1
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
