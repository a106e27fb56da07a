"""A kernel's CUDA source, with what a launch has to know about it."""

from dataclasses import dataclass

KERNEL_NAME = "tma_transpose"


@dataclass(frozen=True)
class Parameter:
    kind: str  # "tensor", "tensor_map" or "scalar"
    index: int  # among the problem's operands, or its scalars
    stride_order: tuple[int, ...] = ()  # a tensor passes its sizes in the order of the axes, and its strides in this


@dataclass(frozen=True)
class Source:
    prelude: str  # the device runtime
    kernel: str
    epilogue: str
    parameters: tuple[Parameter, ...]
    nvfuser_padding: int = 0  # bytes that nvFuser's own arena leaves between buffers. The Plan's layout replaces it.

    @property
    def text(self) -> str:
        return self.prelude + self.kernel + self.epilogue


def cache_hint(policy: str) -> tuple[str, str, str]:
    """PTX that gives a copy an L2 policy: what goes before it, its qualifier, and its last operand."""
    if policy == "normal":
        return "", "", ""
    return f".reg .b64 policy; createpolicy.fractional.L2::{policy}.b64 policy; ", ".L2::cache_hint", ", policy"
