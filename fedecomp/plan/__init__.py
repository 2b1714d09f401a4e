"""What to compute: Q's blocks, the update that each variable gets, and the order and cost of elimination."""

from fedecomp.plan.blocks import Block, Unit, is_temporal
from fedecomp.plan.conjugacy import products_of, spread_of, statistic_through
from fedecomp.plan.elimination import Step, settle_lag
from fedecomp.plan.explain import Explanation, explain
from fedecomp.plan.planning import Plan, Rule, make_plan

__all__ = [
    "Block",
    "Explanation",
    "Plan",
    "Rule",
    "Step",
    "Unit",
    "explain",
    "is_temporal",
    "make_plan",
    "products_of",
    "settle_lag",
    "spread_of",
    "statistic_through",
]
