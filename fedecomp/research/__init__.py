"""Which terms matter: comparing granularities, and choosing one under a budget."""

from fedecomp.research.choosing import choose_granularity
from fedecomp.research.comparing import Comparison, compare_granularities

__all__ = ["Comparison", "choose_granularity", "compare_granularities"]
