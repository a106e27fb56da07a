"""`tma-transpose bench` as a script: python perf/benchmark.py --help"""

import typer

from tma_transpose.perf.bench_command import bench

if __name__ == "__main__":
    typer.run(bench)
