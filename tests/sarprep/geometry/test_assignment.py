import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

from sarprep.geometry.assignment import solve_assignment


@pytest.mark.parametrize("seed", range(20))
def test_assignment_equals_the_dense_solution(seed):
    rng = np.random.default_rng(seed)
    row_count, column_count = rng.integers(0, 7, 2)
    costs = np.where(rng.random((row_count, column_count)) < 0.5, rng.normal(size=(row_count, column_count)), np.inf)
    _, expected = linear_sum_assignment(np.hstack([costs, np.full((row_count, row_count), 0.3)]))
    rows, columns = np.nonzero(np.isfinite(costs))
    assigned = solve_assignment(rows, columns, costs[rows, columns], row_count, unassigned_cost=0.3)
    assert assigned.tolist() == np.where(expected < column_count, expected, -1).tolist()
