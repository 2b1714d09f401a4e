"""What to compute: Q's blocks, the update that each variable gets, and the order and cost of elimination."""

from fedecomp.plan.blocks import Belief, BlockPlan, Form, Request, node_dim
from fedecomp.plan.conjugacy import is_of_matrix, products_of, spread_of, statistic_through
from fedecomp.plan.elimination import Step, eliminate, settle_lag
from fedecomp.plan.explain import Explanation, explain
from fedecomp.plan.neighbours import is_temporal
from fedecomp.plan.planning import Plan, make_plan
from fedecomp.plan.rules import Rule

__all__ = [
    "Belief",
    "BlockPlan",
    "Explanation",
    "Form",
    "Plan",
    "Request",
    "Rule",
    "Step",
    "eliminate",
    "explain",
    "is_of_matrix",
    "is_temporal",
    "make_plan",
    "node_dim",
    "products_of",
    "settle_lag",
    "spread_of",
    "statistic_through",
]
