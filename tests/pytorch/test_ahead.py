"""`compile_ahead`."""

import pytest
import torch
from support import T

import tma_transpose as tt
from tma_transpose.runtime import launch
from tma_transpose.runtime.signature import signature


def test_later_calls_need_no_new_kernel_forward_or_backward(device, launches):
    fused = tt.fuse(lambda x, bias, k: T((x + bias).sigmoid() * k), strict=True)
    bias, lengths = torch.randn(24, 1, device=device, requires_grad=True), (0, 7, 8, 40)

    def example(length):
        return torch.randn(length, 24, device=device).T.requires_grad_()

    tt.compile_ahead(fused, [example(5), bias, 2.0], lengths, dim=[-1, None, None])
    ahead = {plan.kernel for plan in launches}
    assert bias.grad is None
    launches.clear()
    for length in lengths:
        (found := fused(example(length), bias, 2.0)).backward(torch.ones_like(found))
    assert {plan.kernel for plan in launches} == ahead and len(ahead) > 3


def test_every_length_then_has_a_class(device, launches, monkeypatch):
    x = torch.randn(300, 64, device=device)
    tt.compile_ahead(tt.transpose, [x[:1]], range(256, 301, 4))
    monkeypatch.delattr(launch, "Launcher")
    launches.clear()
    assert all(torch.equal(tt.transpose(x[:rows]), x[:rows].T) for rows in range(256, 301, 4)) and len(launches) == 12


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((torch.ones(2, 2), [1]), TypeError, "not one tensor"),
        (([torch.ones(2, 2)], [1], 2), ValueError, "input 0 has no axis 2"),
        (([torch.ones(2, 2), 3], [1], [0, 0]), ValueError, "input 1 has no axis 0"),
        (([torch.ones(2, 2)], [1], [0, 0]), ValueError, "dim has 2 entries"),
        (([torch.ones(2, 2)], [1], [None]), ValueError, "no input has an axis"),
        (([torch.ones(2, 2).numpy()], [1]), TypeError, "input 0 must be a tensor.*from_dlpack"),
        (([torch.ones(2, 2)], [1, -1]), ValueError, "one is -1"),
    ],
)
def test_bad_input_is_refused_before_any_call(arguments, error, message):
    with pytest.raises(error, match=message):
        tt.compile_ahead(lambda *_: pytest.fail("it ran"), *arguments)


@pytest.mark.parametrize(
    ("example", "dim"),
    [
        (lambda n, device: torch.zeros(2, n, 3, 4, 16, device=device)[:, :, 1], 1),
        (lambda n, device: torch.zeros(40, 64, device=device)[:, 1 : n + 1], 1),
        (lambda n, device: torch.zeros(n, 1, device=device).expand(n, 32), 0),
        (lambda n, device: torch.zeros(2, 8, n, 1, device=device).permute(0, 2, 3, 1), 1),
    ],
)
def test_the_zeros_have_the_examples_gaps_and_alignment(example, dim, device):
    seen, lengths = [], (7, 24)
    tt.compile_ahead(lambda x: seen.append(signature(x)), [example(12, device)], lengths, dim)
    assert seen == [signature(example(length, device)) for length in lengths]


@pytest.mark.parametrize("call", ["compile_ahead", "explain"])
@pytest.mark.parametrize("part", [lambda model: model, lambda model: tt.fuse(model), lambda model: model.forward])
def test_a_trial_call_leaves_a_models_statistics_alone(call, part, device):
    model, x = torch.nn.Sequential(torch.nn.BatchNorm1d(24)).to(device), torch.randn(8, 24, device=device)
    model(x + 3)
    before = {name: one.clone() for name, one in model.state_dict().items()}
    tt.explain(part(model), [x]) if call == "explain" else tt.compile_ahead(part(model), [x], [4, 16])
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
