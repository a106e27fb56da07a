"""The dtypes that kernels compute with, by PyTorch's names."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal["bool", "int", "float", "complex"]


@dataclass(frozen=True)
class Dtype:
    kind: Kind
    itemsize: int
    cuda: str  # its type in kernels/dtypes.cuh


DTYPES = {
    "bool": Dtype("bool", 1, "bool"),
    "int8": Dtype("int", 1, "signed char"),
    "uint8": Dtype("int", 1, "unsigned char"),
    "int16": Dtype("int", 2, "short"),
    "uint16": Dtype("int", 2, "unsigned short"),
    "int32": Dtype("int", 4, "int"),
    "uint32": Dtype("int", 4, "unsigned"),
    "int64": Dtype("int", 8, "long long"),
    "uint64": Dtype("int", 8, "unsigned long long"),
    "float8_e4m3fn": Dtype("float", 1, "E4M3"),
    "float8_e5m2": Dtype("float", 1, "E5M2"),
    "float8_e4m3fnuz": Dtype("float", 1, "Fnuz<3>"),
    "float8_e5m2fnuz": Dtype("float", 1, "Fnuz<2>"),
    "float8_e8m0fnu": Dtype("float", 1, "E8M0"),
    "float16": Dtype("float", 2, "Half"),
    "bfloat16": Dtype("float", 2, "BFloat"),
    "float32": Dtype("float", 4, "float"),
    "float64": Dtype("float", 8, "double"),
    "complex32": Dtype("complex", 4, "Complex<Half>"),
    "complex64": Dtype("complex", 8, "Complex<float>"),
    "complex128": Dtype("complex", 16, "Complex<double>"),
}
ITEMSIZES = {name: dtype.itemsize for name, dtype in DTYPES.items()}
# A copy only moves bits, so all dtypes of one size share a kernel, those that are not listed too.
CARRIERS = {1: "float8_e4m3fn", 2: "float16", 4: "int32", 8: "int64", 16: "complex128"}
REAL_PARTS = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}


def widened(dtype: str) -> str:
    """The dtype in which its arithmetic is done."""
    if DTYPES[dtype].kind == "float" and DTYPES[dtype].itemsize < 4:
        return "float32"
    return "complex64" if dtype == "complex32" else dtype
