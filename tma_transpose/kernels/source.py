"""A kernel's CUDA source, with what a launch has to know about it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tma_transpose.planning.gpu import Gpu
from tma_transpose.planning.plan import Kernel

HEADERS = Path(__file__).parent


@dataclass(frozen=True)
class Parameter:
    kind: str  # "tensor", "tensor_map" or "scalar"
    index: int  # among the problem's operands, or its scalars
    stride_order: tuple[int, ...] = ()  # a tensor passes its sizes in the order of the axes, and its strides in this


@dataclass(frozen=True)
class Source:
    name: str  # of the entry point, as a profile shows it
    prelude: str
    kernel: str
    epilogue: str
    parameters: tuple[Parameter, ...]
    nvfuser_padding: int = 0  # bytes that nvFuser's own arena leaves between buffers. The Plan's layout replaces it.

    @property
    def text(self) -> str:
        return self.prelude + self.kernel + self.epilogue

    @property
    def standalone(self) -> str:
        """With each of our headers in the place where it is first included."""
        headers = {f"#include <{path.name}>": path for path in HEADERS.glob("*.cuh")}
        unread = headers.copy()

        def lines(text: str) -> Iterator[str]:
            for line in text.splitlines(keepends=True):
                if (directive := line.strip()) in unread:
                    yield from lines(unread.pop(directive).read_text())
                elif directive not in (*headers, "#pragma once"):
                    yield line

        return "".join(lines(self.text))


@dataclass(frozen=True)
class Renderer:
    render: Callable[[Kernel, Gpu], Source]
    folders: tuple[Path, ...]  # of the code that shapes its kernels, whose change retires the cached ones
    options: tuple[str, ...] = ()  # for NVRTC


def cache_hint(policy: str) -> tuple[str, str, str]:
    """PTX that gives a copy an L2 policy: what goes before it, its qualifier, and its last operand."""
    if policy == "normal":
        return "", "", ""
    return f".reg .b64 policy; createpolicy.fractional.L2::{policy}.b64 policy; ", ".L2::cache_hint", ", policy"


def policy_macros(loads: str, stores: str = "normal", *, streams: bool) -> str:
    """What instructions.cuh needs defined. With `streams`, plain stores are the first to leave L2."""
    macros = {"PLAIN_STORE_HINT": ".cs" if streams else ""}
    for way, policy in (("LOAD", loads), ("STORE", stores)):
        macros |= zip((f"{way}_POLICY", f"{way}_HINT", f"{way}_OPERAND"), cache_hint(policy), strict=True)
    return "".join(f'#define {name} "{text}"\n' for name, text in macros.items())


def constants(wide_indices: bool, numbers: Mapping[str, int], lists: Mapping[str, Sequence[int]]) -> Iterator[str]:
    index = "long long" if wide_indices else "int"
    yield from (f"using Index = {index};", f"using Position = unsigned {index};")
    yield from (f"constexpr int k{name} = {int(value)};" for name, value in numbers.items())
    yield from (f"#define {name} {{{', '.join(map(str, values))}}}" for name, values in lists.items())


def struct(
    name: str,
    comment: str,
    types: Mapping[str, str],
    numbers: Mapping[str, int],
    lists: Mapping[str, Sequence[int]] | None = None,
) -> Iterator[str]:
    """A list becomes a function, since device code cannot index a static member."""
    yield f"struct {name} {{  // {comment}"
    yield from (f"  using {alias} = {text};" for alias, text in types.items())
    yield f"  static constexpr int {', '.join(f'k{key} = {int(value)}' for key, value in numbers.items())};"
    for key, values in (lists or {}).items():
        table = f"constexpr int all[] = {{{', '.join(map(str, values))}}};"
        yield f"  __device__ static constexpr int {key}(int i) {{ {table} return all[i]; }}"
    yield "};"
