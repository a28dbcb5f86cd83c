"""One-to-one assignment between two sets, of which only some pairs may match."""

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import min_weight_full_bipartite_matching


def solve_assignment(
    rows: np.ndarray, columns: np.ndarray, costs: np.ndarray, row_count: int, unassigned_cost: float
) -> np.ndarray:
    """Return the column of each row, or -1, in the assignment of least total cost.

    Args:
        rows, columns, costs: Of each pair that may match.
        row_count: The length of the result.
        unassigned_cost: The cost of a row that has no column.
    """
    column_count, row_indices = columns.max(initial=-1) + 1, np.arange(row_count)
    costs = np.r_[costs, np.full(row_count, unassigned_cost)]  # each row also has a dummy column
    indices = np.r_[rows, row_indices], np.r_[columns, column_count + row_indices]
    weights = 1 + costs - costs.min(initial=0)  # 0 is no edge
    graph = csr_array((weights, indices), (row_count, column_count + row_count))
    _, assigned = min_weight_full_bipartite_matching(graph)
    return np.where(assigned < column_count, assigned, -1)
