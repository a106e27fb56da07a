"""Finding the stack and building the patches."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from support import run_python

import tma_transpose as tt
from tma_transpose.nvfuser import build, stack


@pytest.mark.parametrize(
    ("package", "version", "message"),
    [
        ("torch", "2.14.1", "made for torch 2.10 and 2.11, not 2.14.1"),
        ("torch", None, "torch is not installed"),
        ("nvfuser", "0.2.35", "not 0.2.35"),
        ("nvfuser", None, "no nvFuser wheel is installed"),
    ],
)
def test_another_stack_is_told_what_to_install(package, version, message, monkeypatch):
    real, other = stack._installed, version and SimpleNamespace(version=version)
    monkeypatch.setattr(stack, "_installed", lambda name: other if name.startswith(package) else real(name))
    with pytest.raises(tt.SetupError, match=f'{message}.*pip install "..nvfuser."'):
        stack.find_stack()


def test_a_missing_compiler_is_named_before_native_code_loads(tmp_path):
    code = """
import sys, tma_transpose as tt
try:
    import tma_transpose.nvfuser.native
except tt.SetupError as error:
    print(error, "torch" in sys.modules, "nvfuser_direct" in sys.modules)
"""
    printed = run_python(code, CXX="no-such-compiler", TMA_TRANSPOSE_CACHE=str(tmp_path))
    assert "apt install g++" in printed and printed.endswith("False False")


@pytest.fixture
def counting_compiler(tmp_path, monkeypatch):
    """It only counts its calls, and fails if given --fail. Every other test runs on the real build."""
    (compiler := tmp_path / "compiler.py").write_text(
        "import sys, time\ntime.sleep(0.5)\nopen(sys.argv[sys.argv.index('-o') + 1], 'w').write('whole')\n"
        f"open({str(tmp_path / 'calls')!r}, 'a').write('x')\nsys.exit('--fail' in sys.argv)"
    )
    monkeypatch.setenv("CXX", f"{sys.executable} {compiler}")
    monkeypatch.setenv("TMA_TRANSPOSE_CACHE", str(tmp_path / "cache"))
    return lambda: len((tmp_path / "calls").read_text())


def built_libraries():
    with build.built_patches(stack.find_stack()) as folder:
        return {(folder / f"{name}.so").read_text() for name in build.LIBRARIES}


@pytest.mark.long
@pytest.mark.parametrize("damaged", ["who", "", "wholf"])
@pytest.mark.parametrize("name", ["bindings.so", "torch_abi.so", "checksum"])
def test_a_damaged_file_is_rebuilt_once(name, damaged, counting_compiler, tmp_path):
    built_libraries()
    (file,) = tmp_path.rglob(name)
    file.write_text(damaged)
    assert built_libraries() == built_libraries() == {"whole"}
    assert counting_compiler() == 2 * len(build.LIBRARIES)


def test_a_failed_build_is_tried_again_only_with_another_compiler(counting_compiler, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("CXX", os.environ["CXX"] + " --fail")
        for _ in range(2):
            with pytest.raises(tt.SetupError, match=r"failed on torch_abi\.cpp"):
                built_libraries()
    assert counting_compiler() == 1 and built_libraries() == {"whole"}


def test_processes_that_start_together_build_once(counting_compiler):
    code = """
from tma_transpose.nvfuser import build, stack
with build.built_patches(stack.find_stack()) as folder:
    print((folder / "bindings.so").read_text())
"""
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run_python, [code] * 4)) == ["whole"] * 4
    assert counting_compiler() == len(build.LIBRARIES)


def test_a_failed_build_shows_the_compilers_words_and_caches_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TMA_TRANSPOSE_CACHE", str(tmp_path))
    monkeypatch.setenv("CXX", "g++ -fno-such-flag")
    with pytest.raises(tt.SetupError, match="no-such-flag"), build.built_patches(stack.find_stack()):
        pass
    assert "building the nvFuser patches" in capsys.readouterr().err and not list(tmp_path.rglob("*.so"))
