"""timm's MLP-Mixer, which transposes its activations twice in every block, with those transposes replaced."""

import copy
from functools import partial

import timm
import torch
from torch.utils.benchmark import Timer

import tma_transpose as tt


@tt.fuse
def add_transposed(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return x + y.mT


def mixer_block(block: torch.nn.Module, x: torch.Tensor) -> torch.Tensor:
    x = tt.contiguous(x)  # the stem hands the first block a transposed view
    x = add_transposed(x, block.mlp_tokens(tt.transpose(block.norm1(x))))
    return x + block.mlp_channels(block.norm2(x))


device, dtype, batch = ("cuda", torch.float16, 256) if torch.cuda.is_available() else ("cpu", torch.float32, 1)
stock = timm.create_model("mixer_s16_224", pretrained=False).eval().to(device, dtype)
torch.nn.init.normal_(stock.head.weight, std=0.02)  # timm starts it at zero, which would hide any difference
ours = copy.deepcopy(stock)
for block in ours.blocks:
    block.forward = partial(mixer_block, block)

images = torch.randn(batch, 3, 224, 224, device=device, dtype=dtype)
with torch.inference_mode():
    torch.testing.assert_close(ours(images), stock(images), rtol=0.02, atol=0.02)
    for label, model in (("stock", stock), ("tma_transpose", ours)):
        timer = Timer("model(images)", globals={"model": model, "images": images})
        print(f"{label}: {timer.blocked_autorange(min_run_time=1).median * 1e3:.1f} ms for a batch of {batch}")
