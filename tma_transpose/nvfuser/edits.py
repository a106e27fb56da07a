"""The only module that edits nvFuser's output. Each edit says what nvFuser cannot, and matches exactly or raises."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from tma_transpose.errors import ValidationError
from tma_transpose.kernels.source import cache_hint
from tma_transpose.planning.tile_kernel import TileKernel

KERNEL_NAME = "tma_transpose_nvfuser"
ARENA = "  const unsigned smem_offset = 0;\n"
IN_ARENA = r"\(array \+ smem_offset \+ \d+(?:LL)?\);\n"
ELECTED = "  if (Hopper::electSync(4294967295U) && threadIdx.x < 32) {\n"
WAIT = "  mbarrier::waitParity(barrier, 0U);\n"
STATEMENT = re.compile(r"(?:  #pragma .*\n)?  \S.*\n(?:   .*\n|  \}.*\n)*")
COPY = re.compile(
    r"Hopper::cpAsyncBulkTensorTile(?P<way>G2S|S2G)\(\(Hopper::\w+<\d>\{ (?P<map>\w+|\(&\w+\)), "
    r"(?P<origin>\w+|\(Array<int, \d, 1>\{.*?\}\))(?:, toSmem\(.*\))? \}\), toSmem\((?P<buffer>T\d+)\)\);"
)
PROTOCOL = re.compile(
    rf"{COPY.pattern}|(\w+ = )?mbarrier::\w+\(.*\);|uint64_t \w+;|__syncthreads\(\);|fenceAsyncProxy\(\);"
    r"|cpAsyncBulk(Commit|Wait)Group.*\(\);"
)
CONTROL = re.compile(r"(if |for)\(.*\) \{|\}|#pragma unroll.*")
PACK = """
template <int N> __device__ inline void pack_FORMAT(void* to, const float* from) {
  unsigned short pairs[N / 2];
#pragma unroll
  for (int i = 0; i < N / 2; ++i) {
    asm("cvt.rn.satfinite.FORMATx2.f32 %0, %1, %2;" : "=h"(pairs[i]) : "f"(from[2 * i + 1]), "f"(from[2 * i]));
    if (N == 2) *(unsigned short*)to = pairs[0];
    if (i % 2) asm("mov.b32 %0, {%1, %2};" : "=r"(((unsigned*)to)[i / 2]) : "h"(pairs[i & ~1]), "h"(pairs[i]));
  }
}
"""


@dataclass(frozen=True)
class Copy:
    """One of nvFuser's TMA instructions, in terms of the kernel's parameters alone."""

    way: str
    tensor_map: str
    origin: list[str]
    buffer: str


def entry_point(code: str, threads: int) -> str:
    """A name that the driver can find, and a bound that lets the compiler use the registers that a block has."""
    bounded = f'extern "C" __global__ void __launch_bounds__({threads}) {KERNEL_NAME}('
    return _replace("entry_point", code, f"__global__ void {KERNEL_NAME}(", bounded)


def separate_registers(code: str) -> str:
    """nvFuser lets two register arrays share storage even where one is filled in another order than the other is read.

    That overwrites values of a sub-tile before their use. The compiler finds the safe reuses by itself.
    """
    code = re.sub(r"// Alias Allocation - register\n +auto& (T\d+) = (T\d+);", r"decltype(\2) \1;", code)
    recast = r"// Alias Allocation \(changing dtype\) - register\n +auto (T\d+) = \*reinterpret_cast<(.*)\*>\(&T\d+\);"
    code = re.sub(recast, r"\2 \1;", code)
    if re.search("Alias Allocation.* - register", code):
        raise ValidationError("the edit `separate_registers` found an alias that it cannot read")
    return code


def planned_arena(code: str, kernel: TileKernel, buffers: Mapping[str, int]) -> str:
    """Put each buffer where the Plan has it, on a base aligned for the widest swizzle.

    nvFuser declares only 128 bytes of alignment. It also reuses a load's buffer for a store of another layout,
    with no barrier between the reads and the writes.
    """
    code = _replace("planned_arena", code, "alignas(128) extern __shared__", "alignas(1024) extern __shared__")
    offsets = {buffer.operand: buffer.offset for buffer in kernel.buffers}
    types = {name: kind for kind, name in re.findall(r"(\S+)\* (T\d+) = reinterpret_cast", code)}
    placed = ARENA
    for name, operand in buffers.items():
        own = rf"  (?P<own>\S+)\* {name} = reinterpret_cast<.*>{IN_ARENA}"
        reused = rf"  // Alias Allocation - shared\n  auto& {name} = (?P<other>T\d+);\n"
        recast = rf"  // Alias Allocation \(changing dtype\) - shared\n  auto {name} = .*<Array<(?P<recast>.+?), \d.*\n"
        found = _find("planned_arena", code, f"{own}|{reused}|{recast}")
        types[name] = kind = found["own"] or found["recast"] or types[found["other"]]
        placed += f"  {kind}* {name} = reinterpret_cast<{kind}*>(array + {offsets[operand]});\n"
        code = code.replace(found[0], "")
    code = re.sub(rf"  uint64_t\* T\d+ = reinterpret_cast<uint64_t\*>{IN_ARENA}", "", code)
    if None in offsets:
        placed += f"  const unsigned barrier = toSmem(array + {offsets[None]});\n"
    if "+ smem_offset" in code:
        raise ValidationError("the edit `planned_arena` found a shared buffer that the plan does not have")
    return _replace("planned_arena", code, ARENA, placed)


def shared_barrier(code: str, kernel: TileKernel, buffers: Mapping[str, int]) -> str:
    """One thread issues every load at once, under one barrier, and every store after all threads have fenced.

    nvFuser waits for each load in turn, or batches them and may read a tile before its wait. It issues a store
    from all 32 lanes of a warp, and fences after the block's barrier, where the hardware wants it before.
    """
    start = code.index(ARENA) + len(ARENA)
    statements = STATEMENT.findall(code[start:])
    if code[start:] != "".join(statements) + "}\n":
        raise ValidationError("the edit `shared_barrier` cannot split the kernel into statements")
    copies = [_read_copy(found, code) for found in COPY.finditer(code)]
    if sorted(copy.buffer for copy in copies) != sorted(buffers):
        raise ValidationError(f"the edit `shared_barrier` found {len(copies)} copies for {len(buffers)} buffers")
    kept = [statement for statement in statements if not _is_protocol(statement)]
    if any(PROTOCOL.fullmatch(line.strip()) for statement in kept for line in statement.splitlines()):
        raise ValidationError("the edit `shared_barrier` found a copy or a barrier among the arithmetic")

    def issued(way: str) -> str:
        return "".join(line for c in copies if c.way == way for line in _planned_boxes(c, kernel, buffers[c.buffer]))

    if loads := [copy.buffer for copy in copies if copy.way == "G2S"]:
        readers = [place for place, statement in enumerate(kept) if _reads(statement, loads)]
        kept.insert(readers[0], f"  __syncthreads();\n{WAIT}")
        kept.insert(
            sum("(array + " in statement for statement in kept),
            f"{ELECTED}    mbarrier::init(barrier, 1U);\n    mbarrier::fenceInit();\n"
            f"    mbarrier::arriveExpectTX(barrier, {kernel.loaded_bytes}U);\n{issued('G2S')}  }}\n",
        )
    if stores := issued("S2G"):
        kept.append(
            f"  fenceAsyncProxy();\n  __syncthreads();\n{ELECTED}{stores}"
            "    cpAsyncBulkCommitGroup();\n    cpAsyncBulkWaitGroup<0LL>();\n  }\n"
        )
    return code[:start] + "".join(kept) + "}\n"


def barrier_runtime(prelude: str) -> str:
    """Add the fence that shows TMA a new barrier, and keep an arrival's unused state out of local memory."""
    fence = '__device__ inline void fenceInit() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }'
    prelude = _replace("barrier_runtime", prelude, "} // namespace mbarrier", f"{fence}\n}} // namespace mbarrier")
    return _replace("barrier_runtime", prelude, "tx_count) {\n  volatile uint64_t", "tx_count) {\n  uint64_t")


def memory_clobbers(prelude: str, code: str) -> tuple[str, str]:
    """nvFuser's wait and fence do not tell the compiler that memory changes, so a tile's accesses may pass them.

    Its fence also covers global memory, which costs a barrier across the GPU. TMA reads only the tile.
    """
    wait = '::"r"(smem_barrier_ptr),\n      "r"(parity)'
    prelude = _replace("memory_clobbers", prelude, f"{wait});\n#else", f'{wait} : "memory");\n#else')
    if "fenceAsyncProxy" in code:
        fence = '"fence.proxy.async.shared::cta;\\n" ::: "memory");'
        code = _replace("memory_clobbers", code, '"fence.proxy.async;\\n");', fence)
    return prelude, code


def cache_policy(prelude: str, loads: str, stores: str) -> str:
    """Give an L2 policy to every TMA copy: tiled and linear, loads and stores."""

    def hinted(found: re.Match[str]) -> str:
        setup, qualifier, operand = cache_hint(stores if "bulk_group" in found[1] else loads)
        instruction, operands = re.sub(r'"\s+"', "", found[1]).removesuffix("\\n").rstrip(";").split(" ", 1)
        return f'"{{{setup}{instruction}{qualifier} {operands}{operand};}}"'

    edited, count = re.subn(r'"(cp\.async\.bulk\.(?:tensor|shared|global)(?:[^"]|"\s+")*)"', hinted, prelude)
    if count != (expected := 2 + 3 * 5):  # linear both ways; then load, multicast and store at five ranks
        raise ValidationError(f"the edit `cache_policy` found {count} copy instructions, not {expected}")
    return edited


def float_clamp(prelude: str) -> str:
    """nvFuser clamps a float in double precision. Rounding the bounds first gives the same value."""
    doubled = "  return min(max((double)x, minv), maxv);\n"
    return _replace("float_clamp", prelude, doubled, "  return min(max(x, (float)minv), (float)maxv);\n")


def float_abs(prelude: str) -> str:
    """nvFuser's abs of 0.0 is -0.0."""
    compared = "T abs(T a) {\n  return a > 0 ? a : -a;\n}"
    exact = "".join(f"\ntemplate <> __device__ {T} abs({T} a) {{ return fabs(a); }}" for T in ("float", "double"))
    return _replace("float_abs", prelude, compared, compared + exact)


def packed_conversion(prelude: str, code: str) -> tuple[str, str]:
    """nvFuser converts floats to fp8 in pairs, then copies each byte alone. This keeps them in whole words."""
    vector = r"\*reinterpret_cast<Array<\w+, (\d+), \d+>\*>\((&T\d+\[.*\])\)"
    code, count = re.subn(rf"{vector}\n += __float2(e4m3|e5m2)\({vector}\);", r"pack_\3<\1>(\2, \5);", code)
    if re.search(r"__float2(e4m3|e5m2)\(\*reinterpret_cast", code):
        raise ValidationError("the edit `packed_conversion` found a conversion that it cannot read")
    return prelude + "".join(PACK.replace("FORMAT", name) for name in ("e4m3", "e5m2") if count), code


def reads_before_wait(code: str) -> bool:
    """Whether a loaded tile is indexed before the wait on its barrier. nvFuser does not check this."""
    for load in re.finditer(r"G2S\(.*, (barrier|toSmem\(.*\)) \}\), toSmem\((T\d+)\)", code):
        wait = re.compile(rf"mbarrier::wait\w*\({re.escape(load[1])},").search(code, load.end())
        if wait is None or _reads(code[: wait.start()], [load[2]]):
            return True
    return False


def _planned_boxes(copy: Copy, kernel: TileKernel, operand: int) -> Iterator[str]:
    """nvFuser has one box for a tile. The Plan may cut it to the swizzle's width, and interleave its rows."""
    move = kernel.moves[operand]
    column, row, *batch = copy.origin
    rows = [f"{row} / {kernel.chunk}", "0"] if kernel.interleaved and move.is_crossing else [row]
    for box in range(kernel.boxes(move)):
        origin = [f"{column} + {box * kernel.box(move)[0]}", *rows, *batch]
        fields = [copy.tensor_map, f"Array<int, {len(origin)}, 1>{{{', '.join(origin)}}}"]
        fields += ["barrier"] * (copy.way == "G2S")
        name = f"pAsyncBulkTensorTile{copy.way}"
        index = f"Hopper::C{name}Index<{len(origin)}>{{ {', '.join(fields)} }}"
        offset = box * kernel.tile_bytes(move) // kernel.boxes(move)
        yield f"    Hopper::c{name}(({index}), toSmem({copy.buffer}) + {offset});\n"


def _read_copy(found: re.Match[str], code: str) -> Copy:
    def inlined(text: str) -> str:
        """nvFuser hoists pieces of an expression into variables, which may be defined after the copy's new place."""
        return re.sub(r"\b(?:i|a|ptr)\d+\b", lambda name: f"({inlined(definition(name[0]))})", text)

    def definition(name: str) -> str:
        return _find("shared_barrier", code, rf"\n  {name} = (.*);")[1]

    origin = _find("shared_barrier", inlined(found["origin"]), r"\{(.*)\}")[1]
    coordinates, depth = [""], 0
    for character in origin:
        depth += (character == "(") - (character == ")")
        coordinates[-1:] = [coordinates[-1], ""] if character == "," and not depth else [coordinates[-1] + character]
    return Copy(found["way"], inlined(found["map"]), [text.strip() for text in coordinates], found["buffer"])


def _is_protocol(statement: str) -> bool:
    lines = [line.strip() for line in statement.splitlines() if not CONTROL.fullmatch(line.strip())]
    return bool(lines) and all(map(PROTOCOL.fullmatch, lines))


def _reads(code: str, buffers: list[str]) -> bool:
    return re.search(rf"\b({'|'.join(buffers)})\[", code) is not None


def _find(edit: str, text: str, pattern: str) -> re.Match[str]:
    found = list(re.finditer(pattern, text))
    if len(found) != 1:
        raise ValidationError(f"the edit `{edit}` expected one match of {pattern!r}, and found {len(found)}")
    return found[0]


def _replace(edit: str, text: str, old: str, new: str) -> str:
    _find(edit, text, re.escape(old))
    return text.replace(old, new)
