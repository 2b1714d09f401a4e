"""Parameters that are too large to learn. Their M-steps hold many copies of them, and take cubic time."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from fedecomp.errors import LimitError
from fedecomp.plan import Plan

MAX_MATRIX_ENTRIES = 2**24
MAX_SEARCHED_ENTRIES = 2**21


def check_matrices(plan: Plan, fixed: Collection[str]) -> None:
    """Refuse a covariance, or the slopes of a regression, with too many entries."""
    for name, rule in plan.rule_of.items():
        variable = plan.graph[name]
        is_matrix = rule.method == "regression" or variable.support.event_dim == 2
        if is_matrix and name not in fixed and variable.size > MAX_MATRIX_ENTRIES:
            raise LimitError(
                f"The matrices {name!r}, of shape {variable.shape}, have {variable.size:,} entries to learn; the limit "
                f"is {MAX_MATRIX_ENTRIES:,}. Use fewer states or channels, or a diagonal or shared matrix."
            )


def check_searched_regression(plan: Plan, names: Sequence[str], shape: tuple[int, ...]) -> None:
    """A regression whose Hessian, of `shape` (blocks, width), is too large to solve takes gradient steps if it can."""
    hessian = (
        f"{list(names)} form {shape[0]:,} regression(s) of up to {shape[1]:,} unknowns, too large to solve exactly"
    )
    if plan.rule_of[names[0]].posterior:
        raise LimitError(f"{hessian}, which a posterior needs. Leave them out of fd.posterior to learn their mode.")
    entries = sum(plan.graph[name].size for name in names)
    if entries > MAX_SEARCHED_ENTRIES:
        raise LimitError(
            f"{hessian}, and gradient steps take at most {MAX_SEARCHED_ENTRIES:,} entries, not {entries:,}. Use fewer "
            "states or channels, such as the leading principal components."
        )
