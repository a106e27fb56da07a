"""`tma-transpose sweep`, its stored results, and `tune`."""

import subprocess
import sys

import pytest
import torch
from support import ROOT, T, command

import tma_transpose as tt
from tma_transpose.perf import sweep
from tma_transpose.perf.tables import read_results

GRID = "--shape 2048,2048 --param method=tma --param tile_size1=20,64,128 --param resident_blocks=4,8"


def test_static_columns_and_the_reasons_of_illegal_points(tmp_path):
    printed = command(f"sweep {GRID} --gpu gb200 --output {tmp_path / 's.csv'}")
    table = read_results(tmp_path / "s.csv")
    assert "tile_size1=20 must be a multiple" in printed and len(table) == 7 and table["reason"].count() == 2
    assert table["registers"].count() == 5 and not table["share_of_copy"].count()
    assert (set(table["gpu"]), set(table["torch"])) == ({"GB200"}, {torch.__version__})
    assert (tmp_path / "s_heat.png").exists()


def test_an_interrupted_sweep_keeps_its_rows_and_resumes(tmp_path, monkeypatch):
    line, real, batches = f"sweep {GRID} --gpu h100 --output {tmp_path / 's.csv'}", sweep.compile_plans, []

    def interrupted(plans, renderer):
        batches.append(plans)
        if len(batches) == 2:
            raise KeyboardInterrupt
        return real(plans, renderer)

    monkeypatch.setattr(sweep, "BATCH", 4)
    monkeypatch.setattr(sweep, "compile_plans", interrupted)
    assert "the same command resumes" in command(line, exit_code=130)
    assert len(read_results(tmp_path / "s.csv")) == 4
    command(line)
    assert len(batches) == 3 and read_results(tmp_path / "s.csv")["point"].nunique() == 7


def test_another_cards_file_and_a_strangers_file_are_left_alone(tmp_path):
    path = tmp_path / "s.csv"
    command(f"sweep --shape 512,512 --param tile_size1=64 --gpu h100 --output {path}")
    for content, message in ((path.read_text(), "cannot be compared"), ("a,b\n1,2\n", "does not hold results")):
        path.write_text(content)
        assert message in command(f"sweep --shape 512,512 --gpu h200 --output {path}", exit_code=1)
        assert path.read_text() == content


@pytest.mark.nvfuser
def test_the_flags_rows_and_the_pytorch_calls_are_never_mixed(tmp_path):
    line = "sweep --shape 512,512 --param tile_size1=64 --gpu h100 --output"
    command(f"{line} {tmp_path / 'ours.csv'}")
    command(f"{line} {tmp_path / 'flag.csv'} --flag")
    assert [set(read_results(tmp_path / name)["nvfuser"]) == {"none"} for name in ("ours.csv", "flag.csv")] == [
        True,
        False,
    ]
    assert "cannot be compared" in command(f"{line} {tmp_path / 'ours.csv'} --flag", exit_code=1)


def test_it_runs_as_a_script(tmp_path):
    arguments = ["--shape=512,512", "--param=tile_size1=64", "--gpu=h100"]
    subprocess.run([sys.executable, ROOT / "perf/parameter_sweep.py", *arguments], cwd=tmp_path, check=True)
    assert len(read_results(tmp_path / "sweep.csv")) == 2


@pytest.mark.gpu
@pytest.mark.parametrize("extra", ["", "--consumer --op add_relu", pytest.param("--flag", marks=pytest.mark.nvfuser)])
def test_a_timed_sweep(extra, tmp_path):
    printed = command(f"sweep {GRID} {extra} --output {tmp_path / 's.csv'}")
    assert "best point" in printed and read_results(tmp_path / "s.csv")["share_of_copy"].count() == 5
    assert (tmp_path / "s_bandwidth.png").exists()


@pytest.mark.gpu
def test_tune_returns_parameters_to_paste(launches):
    x = torch.randn(4096, 4096, device="cuda")
    before = x.clone()
    pasted = eval(repr(tt.tune(T, [x])), {"TransposeParams": tt.TransposeParams})
    assert len({plan.params for plan in launches}) > 10 and torch.equal(x, before)
    assert torch.equal(tt.fuse(T, pasted, strict=True)(x), x.T) and launches[-1].params == pasted


@pytest.mark.gpu
@pytest.mark.parametrize(
    "function",
    [lambda x: T(torch.constant_pad_nd(x, (0, 0, 0, 8))), lambda x: T(torch.cat([x, -x]))],
    ids=["pad", "cat"],
)
def test_tune_takes_masks_and_pieces(function, launches):
    x = torch.randn(1024, 1024, device="cuda")
    params = tt.tune(function, [x])
    assert torch.equal(tt.fuse(function, params, strict=True)(x), function(x)) and launches[-1].params == params


def test_tune_names_the_device_of_a_padded_tensor():
    with pytest.raises(tt.Unsupported, match="its tensors are on cpu"):
        tt.tune(lambda x: T(torch.constant_pad_nd(x, (0, 0, 0, 8))), [torch.zeros(64, 64)])


def test_tune_needs_a_gpu():
    with pytest.raises(tt.Unsupported, match="not on an NVIDIA GPU"):
        tt.tune(lambda x: x.T.contiguous(), [torch.zeros(64, 64)])


def test_a_join_counts_each_byte_once_as_the_benchmark_does(tmp_path):
    command(
        f"sweep --shape 512,256 --dtype float32 --op join --param tile_size1=64 --gpu h100 --output {tmp_path}/s.csv"
    )
    assert set(read_results(tmp_path / "s.csv")["bytes"]) == {2 * (2 * 512 * 256 * 4)}
