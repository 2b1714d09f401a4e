"""Parameters that are too large to learn. Their M-steps hold many copies of them, and take cubic time."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from fedecomp.errors import LimitError
from fedecomp.plan import Plan

MAX_MATRIX_ENTRIES = 2**24
MAX_HESSIAN_CELLS = 2**28
# The most work, in blocks times width cubed, to factorise a Hessian in every step.
_HESSIAN_WORK = 2**39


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


def is_solved_exactly(plan: Plan, names: Sequence[str], blocks: int, width: int) -> bool:
    """Whether a regression whose Hessian has these blocks takes Newton steps. Otherwise it takes gradient steps.

    Raises if it can take neither. Gradient steps do not lift the limit on cells, since its tables can be as large.
    """
    size = f"{list(names)} form {blocks:,} regression(s) of up to {width:,} unknowns"
    if blocks * width**2 > MAX_HESSIAN_CELLS:
        raise LimitError(
            f"{size}, whose Hessian has {blocks * width**2:,} cells; the limit is {MAX_HESSIAN_CELLS:,}. Use fewer "
            "states or channels, such as the leading principal components."
        )
    is_quick = blocks * width**3 <= _HESSIAN_WORK
    if not is_quick and plan.rule_of[names[0]].posterior:
        raise LimitError(f"{size}, too many for a posterior. Leave them out of fd.posterior to learn their mode.")
    return is_quick
