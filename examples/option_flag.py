"""An existing nvFuser fusion, with and without the option."""

import torch

import tma_transpose as tt

tt.install()  # before nvFuser is imported

from nvfuser_direct import DataType, FusionDefinition  # noqa: E402

with FusionDefinition() as fd:
    x, y = (fd.define_tensor([-1, -1], True, DataType.BFloat16) for _ in range(2))
    total = fd.ops.cast(fd.ops.relu(fd.ops.add(x, y)), DataType.BFloat16)
    fd.add_output(fd.ops.stride_order(fd.ops.permute(total, [1, 0]), [1, 0]))  # row-major, so a real transpose

device = "cuda" if torch.cuda.is_available() else "meta"
inputs = [torch.randn(4096, 2048, dtype=torch.bfloat16, device=device) for _ in range(2)]
print(tt.explain(fd, inputs))

if device == "cuda":
    (ours,) = fd.execute(inputs, _enable_options=["tma_transpose"])
    (stock,) = fd.execute(inputs)
    torch.testing.assert_close(ours, stock, rtol=0, atol=0, check_stride=True)
    print("The option and stock nvFuser give the same values and strides.")
