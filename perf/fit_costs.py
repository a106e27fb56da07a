"""Refits the heuristics' costs to a sweep: python perf/fit_costs.py --help"""

import typer

from tma_transpose.perf.fit import fit_costs

if __name__ == "__main__":
    typer.run(fit_costs)
