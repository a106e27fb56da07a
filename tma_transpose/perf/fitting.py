"""Finds the costs under which the cheapest candidates are the fastest."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tma_transpose.heuristics.candidates import amounts_of
from tma_transpose.heuristics.costs import FITTED, Costs
from tma_transpose.planning.plan import Plan

Array = NDArray[np.float64]
# A choice has no slope, so each candidate gets a chance, which falls by e for this much price. It narrows in turn.
SOFTNESS = (0.03, 0.015, 0.008, 0.004)
STEPS, STEP = 250, 0.05
# Beside the time lost by the choices, these count the squared errors of the prices and of the logarithms of the costs.
# The first keeps a price true to the time, and the second a cost as it is where the sweep says nothing of it.
TRUTH, STIFFNESS = 0.3, 1e-4
CLOSE = 0.15  # a candidate this much slower than the best counts half, so that large errors do not drown close calls


@dataclass(frozen=True)
class Timed:
    """One workload's candidates."""

    amounts: Array  # [candidate, cost]
    times: Array  # over a copy's
    weight: float

    @classmethod
    def of(cls, plans: Sequence[Plan], times: Sequence[float]) -> "Timed":
        """A point on a large tensor is more time, and is measured more exactly."""
        amounts = [[found.get(name, 0) for name in FITTED] for found in map(amounts_of, plans)]
        return cls(np.array(amounts, float), np.array(times), plans[0].problem.moved_bytes ** (1 / 3))


def fitted(workloads: Sequence[Timed]) -> Costs:
    """By Adam's descent on the logarithms, so that no cost falls below 0."""
    shipped, weights = np.array(list(FITTED.values())), np.array([timed.weight for timed in workloads])
    weights /= weights.sum()
    owner = np.repeat(range(len(workloads)), [len(timed.times) for timed in workloads])
    starts = np.flatnonzero(np.diff(owner, prepend=-1))
    amounts = np.vstack([timed.amounts for timed in workloads]) * shipped
    lost = np.hstack([np.log(timed.times / timed.times.min()) for timed in workloads])

    def less_mean(values: Array, shares: Array) -> Array:
        means = np.add.reduceat(values * shares, starts) / np.add.reduceat(shares, starts)
        return np.asarray(values - means[owner])

    closeness = weights[owner] / (1 + (lost / CLOSE) ** 2)
    logs, drift, noise = np.zeros((3, len(shipped)))
    for softness in SOFTNESS:
        for step in range(STEPS):
            prices = amounts @ np.exp(logs)
            chances = np.exp((np.minimum.reduceat(prices, starts)[owner] - prices) / softness)
            chances /= np.add.reduceat(chances, starts)[owner]
            slopes = 2 * TRUTH * closeness / closeness.sum() * less_mean(prices - lost, closeness)
            slopes -= weights[owner] * chances * less_mean(lost, chances) / softness
            slope = slopes @ amounts * np.exp(logs) + 2 * STIFFNESS * logs
            drift, noise = 0.9 * drift + 0.1 * slope, 0.99 * noise + 0.01 * slope**2
            logs -= STEP * (1 - step / STEPS) * drift / (np.sqrt(noise) + 1e-9)
    return {name: float(f"{cost:.3g}") for name, cost in zip(FITTED, shipped * np.exp(logs), strict=True)}


def loss(workloads: Sequence[Timed], costs: Costs) -> float:
    """The share by which the cheapest candidate is slower than the fastest, on average."""
    vector = np.array([costs[name] for name in FITTED])
    ratios = [timed.times[(timed.amounts @ vector).argmin()] / timed.times.min() for timed in workloads]
    return float(np.mean(ratios)) - 1
