"""Training in fp8: linear layers whose casts are ours, and whose GEMMs are PyTorch's."""

from tma_transpose.fp8.conversion import convert
from tma_transpose.fp8.experts import grouped_linear
from tma_transpose.fp8.layer import Linear, linear
from tma_transpose.fp8.reuse import reusing_weights
from tma_transpose.fp8.routing import Routing, route

__all__ = ["Linear", "Routing", "convert", "grouped_linear", "linear", "reusing_weights", "route"]
