"""A model with parameters."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fedecomp import storage
from fedecomp.api import fitting, marginals, results, sampling, saving
from fedecomp.api.results import Bound
from fedecomp.api.schema import KnownSizes
from fedecomp.api.surveys import for_each_part
from fedecomp.data import Source
from fedecomp.learning.em import Run
from fedecomp.learning.options import Options, generator
from fedecomp.settings import engine_settings
from fedecomp.terms import Column, Terms

if TYPE_CHECKING:
    from fedecomp.api.model import Model


class Fitted:
    """What `Model.fit` and `Model.with_params` return.

    Results are NumPy, and a sample's never depend on the others'.
    """

    def __init__(self, model: Model, bound: Bound) -> None:
        self.model, self._bound = model, bound

    def bound(self, X: Any = None, sizes: KnownSizes | None = None) -> Bound:
        """The parameters with their schema. A fit settled that once; the arguments serve `with_params`."""
        return self._bound

    @property
    def run(self) -> Run:
        return self._bound.run

    @property
    def params(self) -> dict[str, np.ndarray]:
        """The shared parameters: their modes, or under `fd.posterior` their means."""
        return {name: np.array(value) for name, value in self.run.shared.values.items()}

    @property
    def param_posteriors(self) -> dict[str, Any]:
        """A NumPyro distribution for each parameter that `fd.posterior` names."""
        with engine_settings():
            return marginals.parameter_posteriors(self.bound()) if self.run.posteriors else {}

    @property
    def history(self) -> np.ndarray:
        """The objective after each step: the samples' weighted F, plus the terms of the shared parameters."""
        return np.array(self.run.history)

    @property
    def converged(self) -> bool:
        return self.run.converged

    @property
    def n_iter(self) -> int:
        return len(self.run.history)

    def free_energy(self, X: Any) -> np.ndarray:
        """F = E[log Q] - E[log P] of each sample, in nats: -log p(x) if Q is exact."""
        return results.free_energy_all([self], X)[:, 0]

    def decompose(self, X: Any, granularity: Any = "state", keep: Any = ()) -> Terms:
        """Split each sample's free energy into terms that sum to it.

        Args:
            granularity: "total", "kind", "factor", "state" or "configuration"; or a dict from factors to one of these
                or to a tuple of variables and axes, with "*" for all others.
            keep: Plates and axes that are not summed out; as a dict, the number of runs that each is pooled into.
        """
        return results.decompose_all([self], X, granularity, keep)[0]

    def columns(self, granularity: Any = "state", keep: Any = ()) -> list[Column]:
        """The columns that `decompose` would give."""
        with engine_settings():
            schema = self.bound().schema
            reader, columns = results.features_for(schema.plan, granularity, keep, schema.lengths or {})
        return list(columns()) if reader.width else []

    def scores(self, X: Any, keep: Any = ()) -> Terms:
        """Fisher scores: each sample's gradient of -F in unconstrained coordinates, such as logits."""
        return results.scores_all([self], X, keep)[0]

    def posterior(self, X: Any, distributions: bool = False, variables: Sequence[str] | None = None) -> dict[str, Any]:
        """By latent, (samples, plates..., own axes): probabilities of states, or means. A list if lengths differ.

        Args:
            distributions: Give NumPyro distributions instead.
            variables: Only these.
        """
        with engine_settings():
            return marginals.marginals(self.bound(X), X, variables, "parameters" if distributions else "means")

    def most_probable(self, X: Any, variables: Sequence[str] | None = None) -> dict[str, Any]:
        """The jointly most probable states of each discrete block of Q: Viterbi's path on a chain."""
        with engine_settings():
            return marginals.marginals(self.bound(X), X, variables, "states")

    def lengths(self, X: Any) -> np.ndarray:
        """The number of elements in each sample's plates, counts included."""
        with engine_settings():
            return np.concatenate(
                list(for_each_part(X, lambda part: self.bound(part).schema.encode(part).sample_lengths()))
            )

    def sample(
        self, n: int, sizes: Mapping[str, int] | None = None, random_state: Any = None, given: Any = None
    ) -> dict[str, np.ndarray]:
        """Draw every variable of `n` samples. `sizes` gives the plates' lengths, and `given` the `fd.given` inputs."""
        if not isinstance(n, int | np.integer) or n < 1:
            raise ValueError(f"n must be a whole number from 1; got {n!r}.")
        declaration, sizes = self.model.declaration, dict(sizes or {})
        axes = {
            name: found for name, found in declaration.data.items() if not isinstance(given, Mapping) or name in given
        }
        source = None if given is None else Source(given, axes, declaration.categories)
        with engine_settings():
            bound = self.bound(sizes=KnownSizes(declaration, sizes, source=source))
            return sampling.sample(bound, int(n), sizes, source, generator(random_state))

    def partial_fit(self, X: Any, decay: float = 0.7, sweeps: int = 20, **options: Any) -> Fitted:
        """A new fit, after one step of stepwise EM on this batch. `history` gains the batch's F before the step.

        The statistics move toward the batch's by (its share of all samples so far) ** `decay`, so 1 forgets nothing.
        Of `Model.fit`'s options, `fixed`, `sample_weight`, `smoothing`, `sweeps` and `distributed` apply.
        """
        with engine_settings():
            return Fitted(
                self.model, fitting.fit_batch(self.bound(X), X, Options.of(options | {"sweeps": sweeps}), decay)
            )

    def save(self, path: saving.Path) -> None:
        """Write the fit to one file, whole or not at all. `fd.load` reads it."""
        saving.save(path, self.model, [self.bound()])

    def __reduce__(self) -> tuple[Any, ...]:
        arrays = storage.Arrays()
        return _restore, (self.model, saving.header_of(self.model, [self._bound], arrays), list(arrays))

    def __repr__(self) -> str:
        return f"Fitted({self.model!r}, {self.n_iter} steps)"


def _restore(model: Model, header: Mapping[str, Any], arrays: list[np.ndarray]) -> Fitted:
    """A pickle holds what a saved file holds, so it too outlives changes to the engine."""
    return Fitted(model, saving.restore(model, header, storage.Arrays(arrays), "The pickle")[0])
