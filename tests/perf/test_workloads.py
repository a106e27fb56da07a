"""The workloads, and files of them as spreadsheets save them."""

from math import prod

import pytest

from tma_transpose.perf.workloads import SHIPPED, random_workloads, read_workloads

CLEAN = "name,dtype,shape,dims\nmine,float16,64 32,1 0\n"


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", ",,\n") + ",,,,,\n\n",
        ' Dims ,Name,DTYPE,shape,notes\n"1,0", mine ,float16,"64, 32",a remark',
    ],
)
def test_a_spreadsheets_file_reads_like_a_clean_one(text, tmp_path):
    (tmp_path / "clean.csv").write_text(CLEAN)
    (tmp_path / "saved.csv").write_bytes(text.encode())
    assert read_workloads(tmp_path / "saved.csv") == read_workloads(tmp_path / "clean.csv")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.encode("utf-16"), "Save it as 'CSV UTF-8'"),
        (CLEAN.replace(",", ";").encode(), "with commas between them"),
        (CLEAN.replace("64 32", "64,32").encode(), "line 2 has 5 cells for 4 columns"),
        (CLEAN.replace("float16", "half precision").encode(), "line 2: dtype 'half precision'"),
        (CLEAN.splitlines()[0].encode(), "no workloads"),
        (b"", "has no column dtype, shape, dims"),
    ],
)
def test_otherwise_the_message_names_the_cause(content, message, tmp_path):
    (tmp_path / "bad.csv").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_workloads(tmp_path / "bad.csv")


def test_the_shipped_and_the_random_workloads():
    assert {workload.group for workload in read_workloads(SHIPPED)} == {
        "aligned",
        "fused",
        "ragged",
        "narrow",
        "quantize",
    }
    assert list(random_workloads(50)) == (some := list(random_workloads(50)))
    assert all(1e6 <= 2 * prod(w.shape) * w.dtype.itemsize <= 1e9 for w in some)
