"""`tma-transpose sweep` as a script: python perf/parameter_sweep.py --help"""

import typer

from tma_transpose.perf.sweep_command import sweep

if __name__ == "__main__":
    typer.run(sweep)
