"""A sweep over two parameters and three sizes. It writes tiles.csv and its plots into the current folder."""

import subprocess
import sys

import pandas as pd

shapes = [f"--shape={size},{size}" for size in (1024, 2048, 8192)]
grid = ["--param=tile_size1=32,64,128", "--param=tile_size2=64,128", "--param=method=tma"]
subprocess.run([sys.executable, "-m", "tma_transpose", "sweep", *shapes, *grid, "--output=tiles.csv"], check=True)

table = pd.read_csv("tiles.csv")
measure = "share_of_copy" if table["share_of_copy"].count() else "shared_memory_bytes"  # no timings without a GPU
print(table.pivot_table(measure, "shape", ["tile_size1", "tile_size2"]))
