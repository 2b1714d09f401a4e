"""Arrays with named dimensions, and their contraction."""

from fedecomp.tensors.contraction import contract
from fedecomp.tensors.indexing import gather
from fedecomp.tensors.matrices import few_at_a_time, inverse_logdet, invert
from fedecomp.tensors.named import (
    SAMPLE,
    Tensor,
    add,
    add_nested,
    canonical,
    is_axis,
    is_node,
    is_plate,
    is_state,
    lift,
    multiply,
    plate_dim,
    plate_dims,
    sizes_of,
)
from fedecomp.tensors.numerics import (
    LOG_ZERO,
    Array,
    digamma,
    exp_of_negative,
    log_above,
    log_gamma,
    materialised,
    reciprocal,
    safe_log,
    stored,
    unfused,
)
from fedecomp.tensors.operands import First, Index, Ones, Operand
from fedecomp.tensors.sharing import sharing
from fedecomp.tensors.slabs import Exponential

__all__ = [
    "LOG_ZERO",
    "SAMPLE",
    "Array",
    "Exponential",
    "First",
    "Index",
    "Ones",
    "Operand",
    "Tensor",
    "add",
    "add_nested",
    "canonical",
    "contract",
    "digamma",
    "exp_of_negative",
    "few_at_a_time",
    "gather",
    "inverse_logdet",
    "invert",
    "is_axis",
    "is_node",
    "is_plate",
    "is_state",
    "lift",
    "log_above",
    "log_gamma",
    "materialised",
    "multiply",
    "plate_dim",
    "plate_dims",
    "reciprocal",
    "safe_log",
    "sharing",
    "sizes_of",
    "stored",
    "unfused",
]
