"""How much of a model's GPU time goes to copies, and what `fuse` and `channels_last` each save in inference.

Name models of timm as arguments, or "llama". Without a GPU it times a small batch, and `fuse` gains nothing.
"""

import sys
from collections.abc import Callable
from typing import Any

import timm
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import tma_transpose as tt

MODELS = ["mixer_s16_224", "swin_tiny_patch4_window7_224", "vit_base_patch16_224", "convnext_tiny", "resnet50", "llama"]
COPIES = ("aten::copy_", "aten::cat", "aten::roll")
DEVICE, DTYPE, IMAGES = ("cuda", torch.bfloat16, 128) if torch.cuda.is_available() else ("cpu", torch.float32, 1)


def model_and_input(name: str) -> tuple[torch.nn.Module, torch.Tensor]:
    if name == "llama":
        sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 16, "num_key_value_heads": 4}
        with torch.device(DEVICE):
            config = LlamaConfig(vocab_size=8192, num_hidden_layers=4, use_cache=False, **sizes)
            return LlamaForCausalLM(config).to(DTYPE).eval(), torch.randint(8192, (4, 16 * IMAGES))
    model = timm.create_model(name).to(DEVICE, DTYPE).eval()
    return model, torch.randn(IMAGES, *model.default_cfg["input_size"]).to(DEVICE, DTYPE)


def milliseconds(model: Callable[..., Any], x: torch.Tensor) -> tuple[float, float]:
    """Of all kernels in a call, and of its copies."""
    model(x)
    with torch.profiler.profile() as profile:
        model(x)
    rows = [row for row in profile.key_averages() if row.device_type.name == DEVICE.upper()]
    time = "self_device_time_total" if DEVICE == "cuda" else "self_cpu_time_total"
    copies = [row for row in profile.key_averages() if row.key in COPIES]
    return sum(getattr(row, time) for row in rows) / 1e3, sum(getattr(row, time) for row in copies) / 1e3


@torch.no_grad()
def report(name: str) -> None:
    model, x = model_and_input(name)
    (eager, copies), (fused, _) = milliseconds(model, x), milliseconds(tt.fuse(model), x)
    line = f"{name}: {eager:.1f} ms, of which {copies / eager:.0%} in copies; {fused:.1f} ms fused"
    if x.dim() == 4:
        last, _ = milliseconds(*(one.to(memory_format=torch.channels_last) for one in (model, x)))
        line += f"; {last:.1f} ms with channels_last"
    print(line)


if __name__ == "__main__":
    for name in sys.argv[1:] or MODELS:
        report(name)
