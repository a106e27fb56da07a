"""The package, built and installed outside the checkout."""

import os
import shutil
import subprocess
import sys
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from support import ROOT, run_python

SOURCES = ["pyproject.toml", "README.md", "LICENSE", "tma_transpose", "csrc_patches", "perf"]


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", *arguments, "-q", "--no-deps", "--no-build-isolation"], check=True)


def copy_of_the_sources(folder):
    folder.mkdir(exist_ok=True)
    subprocess.run(["cp", "-a", *SOURCES, folder], cwd=ROOT, check=True)
    return folder


@pytest.mark.long
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_it_installs_and_runs_the_demo(origin, tmp_path):
    clone, site = copy_of_the_sources(tmp_path / "clone"), tmp_path / "site"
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


@pytest.fixture(scope="module")
def requirements(tmp_path_factory):
    pip(
        "install",
        copy_of_the_sources(tmp_path_factory.mktemp("clone")),
        "--target",
        site := tmp_path_factory.mktemp("site"),
    )
    (installed,) = metadata.distributions(name="tma-transpose", path=[str(site)])
    return [Requirement(line) for line in installed.requires]


def required(requirements, python, machine, extra):
    where = {"python_version": python, "platform_machine": machine, "sys_platform": "linux", "extra": extra}
    return [found for found in requirements if found.marker is None or found.marker.evaluate(where)]


@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
@pytest.mark.parametrize("python", ["3.10", "3.12", "3.13"])
def test_only_the_extra_brings_nvfuser_or_limits_torch(python, machine, requirements):
    for extra in ("", "nvfuser"):
        found = required(requirements, python, machine, extra)
        has_wheel = extra == "nvfuser" and machine == "x86_64" and python != "3.13"
        assert any(r.name.startswith("nvfuser") for r in found) == has_wheel
        assert all(v in r.specifier for r in found if r.name == "torch" for v in ("2.10.0", "2.16.0")) != has_wheel
