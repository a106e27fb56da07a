"""A change to a choice must be meant: measure it, then run golden.py and commit the table with the figures."""

import pytest
from golden import choice, problems, read_table

from tma_transpose.heuristics.costs import FITTED


def test_every_choice_is_the_tables():
    assert {case: choice(case) for case in problems()} == read_table()


@pytest.mark.long
@pytest.mark.parametrize("cost", FITTED)
def test_each_fitted_cost_decides_some_choice(cost, monkeypatch):
    monkeypatch.setitem(FITTED, cost, 0)
    assert any(choice(case) != golden for case, golden in read_table().items())
