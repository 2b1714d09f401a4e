"""A model with parameters."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import numpy as np

from fedecomp.api import fitting, marginals, results, sampling, saving
from fedecomp.api.results import FitState
from fedecomp.api.schema import KnownSizes
from fedecomp.api.surveys import for_each_part
from fedecomp.data import Source
from fedecomp.data.inputs import Label
from fedecomp.learning.em import Run
from fedecomp.learning.options import Options, generator
from fedecomp.learning.stopping import StopReason
from fedecomp.settings import engine_settings
from fedecomp.terms import Column, Terms

if TYPE_CHECKING:
    from fedecomp.api.model import Model


class Fitted:
    """What `Model.fit` and `Model.with_params` return.

    Results are NumPy, and a sample's never depend on the others'.
    """

    def __init__(self, model: Model, bound: FitState) -> None:
        self.model, self._bound = model, bound

    def bound(self, X: Any = None, sizes: KnownSizes | None = None) -> FitState:
        """The parameters with their schema. A fit settled that once; the arguments serve `with_params`."""
        return self._bound

    @property
    def run(self) -> Run:
        return self.bound().run

    @property
    def params(self) -> dict[str, np.ndarray]:
        """The shared parameters: their modes, or under `fd.posterior` their means."""
        return {name: np.array(value) for name, value in self.run.params.values.items()}

    @property
    def categories(self) -> dict[str, tuple[Label, ...]]:
        """By discrete input, the value that each position of its tables stands for."""
        inputs = self.bound().schema.inputs
        return {spec.name: spec.labels or tuple(range(spec.size)) for spec in inputs if spec.kind == "category"}

    @property
    def param_posteriors(self) -> dict[str, Any]:
        """A NumPyro distribution for each parameter that `fd.posterior` names."""
        with engine_settings():
            return copy.deepcopy(marginals.parameter_posteriors(self.bound())) if self.run.posteriors else {}

    @property
    def history(self) -> np.ndarray:
        """The objective after each step: the samples' weighted F, plus the terms of the shared parameters."""
        return np.array(self.run.history)

    @property
    def stop_reason(self) -> StopReason:
        """Why learning ended.

        "converged": a step gained less than `tol`. "max_iter": the steps ran out. "objective rose": a step raised the
        objective beyond rounding, and was undone. "unfinished": this is a checkpoint of a fit that was still going.
        "partial_fit" and "with_params": it came from that call, which tests no convergence.
        """
        return self.run.stop_reason

    @property
    def converged(self) -> bool:
        return self.stop_reason == "converged"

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
        """The number of observed elements in each sample's plates, counts included."""
        with engine_settings():
            return np.concatenate(
                list(for_each_part(X, lambda part: self.bound(part).schema.encode(part).sample_lengths()))
            )

    def sample(
        self, n: int, sizes: Mapping[str, int] | None = None, random_state: Any = None, given: Any = None
    ) -> dict[str, np.ndarray]:
        """Draw every variable of `n` samples.

        Args:
            sizes: The plates' lengths.
            given: The `fd.given` inputs, and values to hold any other variables at. A variable can be held only if all
                the random variables that it depends on are held too.
        """
        if not isinstance(n, int | np.integer) or n < 1:
            raise ValueError(f"n must be a whole number from 1; got {n!r}.")
        declaration, sizes = self.model.declaration, dict(sizes or {})
        axes = {
            name: found for name, found in declaration.data.items() if not isinstance(given, Mapping) or name in given
        }
        source = None if given is None else Source(given, axes, declaration.categories)
        with engine_settings():
            bound = self.bound(sizes=KnownSizes(declaration, sizes, source=source))
            return sampling.draw_samples(bound, int(n), sizes, given, generator(random_state))

    def partial_fit(self, X: Any, decay: float = 0.7, sweeps: int = 20, **options: Any) -> Fitted:
        """A new fit, after one step of stepwise EM on this batch. `history` gains the batch's F before the step.

        The statistics move toward the batch's by (its share of all samples so far) ** `decay`, so 1 forgets nothing.
        Of `Model.fit`'s options, it takes `fixed`, `sample_weight`, `smoothing`, `sweeps` and `distributed`.
        `fixed` and `smoothing` stay as this fit has them, unless they are given.
        """
        kept = {"fixed": self.run.fixed, "smoothing": self.run.smoothing}
        checked = Options.of(kept | options | {"sweeps": sweeps}, "Fitted.partial_fit")
        with engine_settings():
            return Fitted(self.model, fitting.fit_batch(self.bound(X), X, checked, decay))

    def save(self, path: saving.Path) -> None:
        """Write the fit to one file, whole or not at all. `fd.load` reads it."""
        saving.save(path, self.model, [self.bound()])

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.model, *saving.pickled(self.model, self.bound()))

    def __repr__(self) -> str:
        return f"Fitted({self.model!r}, {self.n_iter} steps)"


class _Forked(Fitted):
    """A fit that was unpickled in a forked process, where JAX cannot run. Each use raises the error that says so.

    Raising it during unpickling would kill a pool's worker, and leave the pool waiting for ever.
    """

    def __init__(self, model: Model, error: RuntimeError) -> None:
        self.model, self._error = model, error

    def bound(self, X: Any = None, sizes: KnownSizes | None = None) -> FitState:
        raise self._error

    def __repr__(self) -> str:
        return f"Fitted({self.model!r}, in a forked process)"


def unless_forked(model: Model, restore: Callable[[], Fitted]) -> Fitted:
    """Unpickle a fit of this model."""
    with ExitStack() as stack:
        try:
            stack.enter_context(engine_settings())
        except RuntimeError as error:
            return _Forked(model, error)
        return restore()


def _restore(model: Model, header: Mapping[str, Any], arrays: list[np.ndarray]) -> Fitted:
    """Pickles name this function."""
    return unless_forked(model, lambda: Fitted(model, saving.unpickled(model, header, arrays)))
