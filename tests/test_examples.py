"""The examples, and the Python snippets in the manual and in the docstrings, run as they stand."""

import doctest
import inspect
import math
import re

import pytest
import torch
from support import ROOT, run_python

import tma_transpose as tt

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SNIPPETS = {page.name: re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL) for page in PAGES}
# The README's lines for nvFuser need a fusion, which the flag's page defines.
SNIPPETS["flag.md"].append(SNIPPETS["README.md"].pop())
CALLS = [name for name in tt.__all__ if inspect.isfunction(getattr(tt, name))]
DOCSTRINGS = {name: getattr(tt, name).__doc__ for name in (*CALLS, "TransposeParams")} | {
    f"{package}.{name}": getattr(getattr(tt, package), name).__doc__
    for package in ("validators", "heuristics", "fp8")
    for name in getattr(tt, package).__all__
    if name != "Routing"
}
DOCSTRINGS["validators.check_broadcast_interference"] = DOCSTRINGS["axis_graph"]  # one example shows both


def needs(code):
    return [pytest.mark.nvfuser] if "tt.install()" in code else []


def page_marks(snippets):
    code = "".join(snippets)
    return needs(code) + ([pytest.mark.gpu] if "cuda" in code else [])


def run_example(name, folder):
    return run_python((ROOT / "examples" / name).read_text(), folder)


@pytest.mark.nvfuser
def test_option_flag(tmp_path):
    printed = run_example("option_flag.py", tmp_path)
    assert "TMA store" in printed and ("same values" in printed) == torch.cuda.is_available()


def test_fp8_gemm(tmp_path):
    errors = re.findall(r"relative error (\S+)", run_example("fp8_gemm.py", tmp_path))
    assert len(errors) == 2 and all(0 < float(error) < 0.06 for error in errors)


@pytest.mark.long
@pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU it takes minutes")
def test_fp8_training_stays_with_bfloat16(tmp_path):
    pytest.importorskip("transformers")
    found = re.findall(r"(\w+), (\w+): loss .* and (\S+) on held-out", run_example("fp8_training.py", tmp_path))
    exact = {kind: float(loss) for kind, recipe, loss in found if recipe == "bfloat16"}
    assert len(found) == 7 and max(exact.values()) < 0.7 * math.log(256)
    assert all(float(loss) == pytest.approx(exact[kind], rel=0.01) for kind, _, loss in found)
    assert (tmp_path / "fp8_training.png").read_bytes().startswith(b"\x89PNG")


def test_changing_experts(tmp_path):
    printed = run_example("changing_experts.py", tmp_path)
    assert printed.count("the same bits") == 5 and printed.count("ms against") == 5 * torch.cuda.is_available()


@pytest.mark.long
def test_fused_layouts(tmp_path):
    printed = run_example("fused_layouts.py", tmp_path)
    assert printed.count("the same values") == 3 and printed.count("ms fused") == 3 * torch.cuda.is_available()


@pytest.mark.long
def test_model_layouts(tmp_path):
    pytest.importorskip("timm")  # it brings a torch of its own choice, so only the main environment has it
    assert len(re.findall(r"\d ms for a batch", run_example("model_layouts.py", tmp_path))) == 2


@pytest.mark.long
def test_whole_models(tmp_path):
    pytest.importorskip("timm")
    code = f"import sys; sys.argv[1:] = ['test_vit']\n{(ROOT / 'examples/whole_models.py').read_text()}"
    assert re.search(r"of which \d+% in copies; \S+ ms fused; \S+ ms with channels_last", run_python(code, tmp_path))


def test_every_link_in_the_manual_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {"", *(re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings)}

    pages = [*PAGES, ROOT / "CHANGELOG.md"]
    links = [(page, *found) for page in pages for found in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text())]
    targets = [((page.parent / file).resolve() if file else page, anchor) for page, file, anchor in links]
    broken = [
        (file, anchor) for file, anchor in targets if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert len(links) > 40 and broken == []


@pytest.mark.long
def test_sweep_tiles(tmp_path):
    assert "8192 8192" in run_example("sweep_tiles.py", tmp_path)
    assert (tmp_path / "tiles_heat.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "page", [pytest.param(page, marks=page_marks(code)) for page, code in SNIPPETS.items() if code]
)
def test_the_manuals_snippets(page, tmp_path):
    """A page's snippets share their names."""
    assert run_python("\n".join([*SNIPPETS[page], "print('the end')"]), tmp_path).endswith("the end")


@pytest.mark.long
@pytest.mark.parametrize("page", ["README.md", "transposes.md", "fp8.md", "fuse.md", "quantize.md"])
def test_the_snippets_of_the_pytorch_calls_also_hold_on_a_cpu(page, tmp_path):
    """There PyTorch gives the values, so this checks the calls and not the kernels."""
    code = "\n".join([*SNIPPETS[page], "print('the end')"]).replace('"cuda"', '"cpu"')
    assert run_python(code, tmp_path).endswith("the end")


@pytest.mark.parametrize("name", [pytest.param(name, marks=needs(text)) for name, text in DOCSTRINGS.items()])
def test_each_public_call_has_an_example_that_holds(name, device, launches, request):
    text = DOCSTRINGS[name]
    if name == "tune" and device != "cuda":
        pytest.skip("needs a GPU to time")
    if "tt.install()" in text:
        request.addfinalizer(tt.uninstall)
    example = doctest.DocTestParser().get_doctest(
        text.replace('"cuda"', f'"{device}"'), {"torch": torch, "tt": tt}, name, None, None
    )
    assert any(f"tt.{name}" in step.source for step in example.examples)
    assert doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS).run(example).failed == 0
    assert bool(launches) == ('"cuda"' in text)
