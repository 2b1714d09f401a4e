"""The result of EM."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import jax

from fedecomp.density.state import Parameters
from fedecomp.learning.m_step.update import Uncertainty
from fedecomp.learning.options import Options
from fedecomp.learning.stopping import StopReason
from fedecomp.tensors import Tensor


@dataclass(frozen=True)
class Run:
    """The result of EM from one start.

    Attributes:
        history: The objective after each step.
        statistics: The sufficient statistics under these parameters, from which `partial_fit` goes on.
        extent: The weighted numbers of samples and elements that they stand for.
        missing: The pattern of missing data that they were taken under.
        fixed, smoothing: The options that it was fitted with, which `partial_fit` keeps.
    """

    params: Parameters
    posteriors: dict[str, Uncertainty] = field(default_factory=dict)
    history: tuple[float, ...] = ()
    stop_reason: StopReason = "unfinished"
    statistics: Sequence[Tensor] = ()
    extent: tuple[float, float] = (0.0, 0.0)
    missing: Mapping[str, int] = field(default_factory=dict)
    fixed: tuple[str, ...] = ()
    smoothing: float = Options.smoothing

    def on_host(self) -> Run:
        params, posteriors = jax.device_get((self.params, self.posteriors))
        return replace(self, params=params, posteriors=posteriors)
