"""Imports run one way, and the PyTorch calls need neither nvFuser nor a compiler."""

import ast

import pytest
from support import HAS_NVFUSER, ROOT, run_python

PACKAGE = ROOT / "tma_transpose"
# A module imports only from its own part, and from the layers before its own.
LAYERS = [
    *("errors cache_folder", "ir", "planning", "validators", "heuristics", "planner", "kernels", "runtime"),
    *("pytorch nvfuser", "fp8 targets", "explanation", "perf", "tuning command", "__main__ __init__"),
]
HEIGHTS = {part: height for height, layer in enumerate(LAYERS) for part in layer.split()}


def imports():
    """(the importing part, the imported name), those inside functions too."""
    for path in PACKAGE.rglob("*.py"):
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not getattr(node, "level", 0), f"{path} has a relative import"
                yield from ((part, f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".")) for alias in node.names)


def test_imports_run_one_way():
    ours = {(part, name.split(".")[1]) for part, name in imports() if name.startswith("tma_transpose.")}
    assert len(ours) > 40 and [(a, b) for a, b in ours if a != b and HEIGHTS[a] <= HEIGHTS[b]] == []
    # The public names are for the layers that stand where a user does.
    assert {part for part, name in imports() if name == "tma_transpose"} == {"perf", "command"}


def test_planning_imports_no_torch_and_our_renderers_no_regular_expressions():
    assert min(HEIGHTS[part] for part, name in imports() if name.split(".")[0] == "torch") == HEIGHTS["runtime"]
    assert ("kernels", "re") not in set(imports())


def test_there_are_no_symbolic_links():
    folders = (PACKAGE, *(ROOT / name for name in ("csrc_patches", "docs", "examples", "perf", "tests")))
    assert [path for folder in folders for path in (folder, *folder.rglob("*")) if path.is_symlink()] == []


def test_the_pytorch_calls_load_no_nvfuser_and_start_no_program(tmp_path):
    code = """
import sys, torch, tma_transpose as tt
x = torch.randn(256, 512, device="cuda" if torch.cuda.is_available() else "cpu")
started = []
sys.addaudithook(lambda event, args: event in ("subprocess.Popen", "os.system") and started.append(str(args)))
function = lambda x: (x + 1).T.contiguous()
tt.transpose(x), tt.cast_transpose(x, torch.float8_e4m3fn), tt.fuse(function, strict=True)(x)
names = {tt.explain(function, [x], gpu=gpu).kernel_name for gpu in ("h100", "gb200")}
compilers = [line for line in started if any(word in line for word in ("g++", "gcc", "clang", "nvcc", "c++"))]
print(names, compilers, [name for name in sys.modules if "nvfuser" in name or name.startswith("cuda.bindings.nvrtc")])
"""
    assert run_python(code, TMA_TRANSPOSE_CACHE=str(tmp_path), PATH="").endswith("{'tma_transpose_tiles'} [] []")
    assert [path.name for path in tmp_path.iterdir()] == ["kernels"]


@pytest.mark.parametrize("call", ["tt.install()", "tt.schedule(None, [])", "tt.enabled().__enter__()"])
def test_without_nvfuser_the_flag_names_the_command_that_installs_it(call):
    code = f"""
import tma_transpose as tt
from tma_transpose.nvfuser import stack
stack.NVFUSER_WHEELS = {() if HAS_NVFUSER else "stack.NVFUSER_WHEELS"}
try:
    {call}
except tt.SetupError as error:
    print(error)
"""
    assert 'pip install ".[nvfuser]"' in run_python(code)
