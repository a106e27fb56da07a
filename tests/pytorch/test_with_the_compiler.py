"""`fuse` beside torch.compile and torch.export."""

import torch
from support import T
from torch import nn

import tma_transpose as tt


def test_a_fused_forward_is_exported():
    class Module(nn.Module):
        def forward(self, x):
            return T(x.relu())

    module, x = Module(), torch.randn(16, 24)
    module.forward = tt.fuse(module.forward)
    assert torch.equal(torch.export.export(module, (x,)).module()(x), x.relu().T)


def test_a_compiled_helper_joins_the_kernel_under_the_manuals_stance(device, launches):
    helper, x = (
        torch.compile(lambda x: T(x.relu()), backend="eager", fullgraph=True),
        torch.randn(32, 48, device=device),
    )
    expected = helper(-x)
    with torch.compiler.set_stance("force_eager"):
        assert torch.equal(tt.fuse(lambda x: helper(-x), strict=True)(x), expected) and len(launches) == 1
