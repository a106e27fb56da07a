"""The package, built and installed outside the checkout."""

import os
import shutil
import subprocess
import sys

import pytest
import tomllib
from packaging.requirements import Requirement
from support import ROOT, run_python

SOURCES = ["pyproject.toml", "README.md", "LICENSE", "tma_transpose", "csrc_patches", "perf"]


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", *arguments, "-q", "--no-deps", "--no-build-isolation"], check=True)


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_it_installs_and_runs_the_demo(origin, tmp_path):
    clone, site = tmp_path / "clone", tmp_path / "site"
    clone.mkdir()
    subprocess.run(["cp", "-a", *SOURCES, clone], cwd=ROOT, check=True)
    if origin == "wheel":
        pip("wheel", clone, "--wheel-dir", tmp_path)
        pip("install", *tmp_path.glob("*.whl"), "--target", site)
    else:
        for step in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "Copy"]):
            subprocess.run(["git", *step], cwd=clone, check=True, capture_output=True)
        pip("install", f"git+{clone.as_uri()}", "--target", site)
    shutil.rmtree(clone)

    path = os.pathsep.join([str(site), os.environ.get("PYTHONPATH", "")])
    where = run_python(
        "import tma_transpose.perf.workloads as w; print(w.SHIPPED.resolve(True))", tmp_path, PYTHONPATH=path
    )
    assert where.startswith(str(site))
    demo = [site / "bin/tma-transpose", "demo"]
    assert b"NVRTC compiled it" in subprocess.check_output(demo, cwd=tmp_path, env=os.environ | {"PYTHONPATH": path})
    assert (site / "tma_transpose/py.typed").exists() and list(site.glob("*.dist-info/licenses/LICENSE"))


@pytest.mark.parametrize(
    ("python", "machine", "wanted"), [("3.12", "x86_64", True), ("3.11", "x86_64", False), ("3.12", "aarch64", False)]
)
def test_nvfuser_is_required_only_where_it_has_a_wheel(python, machine, wanted):
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (nvfuser,) = (Requirement(line) for line in listed if line.startswith("nvfuser"))
    assert nvfuser.marker.evaluate({"python_version": python, "platform_machine": machine}) == wanted
