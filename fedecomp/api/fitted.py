"""`Fitted`: the face that users see of a fit's state."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import ArrayLike
from numpyro.distributions import Distribution

from fedecomp.api.fitting import fit_batch
from fedecomp.api.known_parameters import KnownParameters
from fedecomp.api.marginals import marginals, parameter_posteriors
from fedecomp.api.reading import map_batches
from fedecomp.api.results import Granularity, Keep, features_for, free_energies_under, scores_under, terms_under
from fedecomp.api.sampling import draw_samples
from fedecomp.api.saving import pickled, save_fits, unpickled
from fedecomp.api.state import FitState
from fedecomp.api.terms_function import TermsFunction
from fedecomp.data.inputs import Label
from fedecomp.errors import DataError
from fedecomp.execution.queries import tabulate
from fedecomp.language import Declaration
from fedecomp.learning.options import (
    STEPWISE_DECAY,
    STEPWISE_SWEEPS,
    Options,
    ParameterValues,
    Seed,
    generator,
    lists_its_options,
)
from fedecomp.learning.run import Run
from fedecomp.learning.states import dead_states, duplicate_states
from fedecomp.learning.stopping import StopReason
from fedecomp.settings import engine_settings
from fedecomp.storage import FilePath, Record
from fedecomp.terms import Column, Terms


class Declared(Protocol):
    """All that a fit asks of its `Model`, whose file imports this one."""

    @property
    def declaration(self) -> Declaration: ...


ModelType = TypeVar("ModelType", bound=Declared)


class Fitted(Generic[ModelType]):
    """What `Model.fit` and `Model.with_params` return.

    Results are NumPy, and a sample's never depend on the others'.
    """

    def __init__(self, model: ModelType, state: FitState | None, known: KnownParameters | None = None) -> None:
        """Only a fit from `with_params` has `known`, and it has no `state` until it has seen data."""
        self.model, self._state, self._known = model, state, known

    def state(self, X: Any = None) -> FitState:
        """The immutable state of the fit. After `with_params`, the first `X` settles it."""
        if self._state is not None:
            return self._state
        assert self._known is not None
        with engine_settings():
            if X is None:
                return self._known.state_without_data()
            self._state = next(map_batches(X, self._known.state_for))
        return self._state

    @property
    def _run(self) -> Run:
        return self.state().run if self._known is None else self._known.run

    @property
    def params(self) -> dict[str, np.ndarray]:
        """The shared parameters: their modes, or under `fd.posterior` their means."""
        return {name: np.array(value) for name, value in self._run.params.values.items()}

    @property
    def categories(self) -> dict[str, tuple[Label, ...]]:
        """By discrete input, the value that each position of its tables stands for."""
        inputs = self.state().schema.inputs
        return {spec.name: spec.labels or tuple(range(spec.size)) for spec in inputs if spec.kind == "category"}

    @property
    def param_posteriors(self) -> dict[str, Distribution]:
        """A NumPyro distribution for each parameter that `fd.posterior` names."""
        if not self._run.posteriors:
            return {}
        with engine_settings():
            return copy.deepcopy(parameter_posteriors(self.state()))

    @property
    def history(self) -> np.ndarray:
        """The objective after each step: the samples' weighted F, plus the terms of the shared parameters."""
        return np.array(self._run.history)

    @property
    def stop_reason(self) -> StopReason:
        """Why learning ended.

        "converged": less than `tol` is left to gain. "negligible gain": a large fit still gains, but too little to
        matter. "max_iter": the steps ran out. "objective rose": a step raised the objective beyond rounding, and was
        undone. "unfinished": this is a checkpoint of a fit that was still going. "partial_fit" and "with_params": it
        came from that call, which tests no convergence.
        """
        return self._run.stop_reason

    @property
    def converged(self) -> bool:
        return self.stop_reason == "converged"

    @property
    def n_iter(self) -> int:
        return len(self._run.history)

    @property
    def dead_states(self) -> dict[str, list[int]]:
        """By discrete latent that has any, the states that next to none of the training data uses."""
        if not self._run.statistics:
            return {}
        with engine_settings():
            return dead_states(self.state().network, self._run.statistics)

    @property
    def duplicate_states(self) -> dict[str, list[tuple[int, ...]]]:
        """By discrete latent that has any, the groups of states that give its children the same distribution."""
        if not self._run.statistics:
            return {}
        with engine_settings():
            network, run = self.state().network, self._run
            return duplicate_states(network, run.params, tabulate(network, run.params), run.statistics)

    def free_energy(self, X: Any) -> np.ndarray:
        """F = E[log Q] - E[log P] of each sample, in nats: -log p(x) if Q is exact."""
        return free_energy_all([self], X)[:, 0]

    def decompose(self, X: Any, granularity: Granularity = "state", keep: Keep = ()) -> Terms:
        """Split each sample's free energy into terms that sum to it.

        Args:
            granularity: "total", "kind", "factor", "state" or "configuration"; or a dict from factors to one of these
                or to a tuple of variables and axes, with "*" for all others.
            keep: Plates and axes that are not summed out; as a dict, the number of runs that each is pooled into.
        """
        return decompose_all([self], X, granularity, keep)[0]

    def columns(self, granularity: Granularity = "state", keep: Keep = ()) -> list[Column]:
        """The columns that `decompose` would give."""
        with engine_settings():
            schema = self.state().schema
            features = features_for(schema.plan, granularity, keep, schema.lengths or {})
        return list(features.columns()) if features.reader.width else []

    def terms_function(self, X: Any, granularity: Granularity = "state", keep: Keep = ()) -> TermsFunction:
        """A pure function from a dict of parameters to these samples' terms, as an array of (samples, columns).

        It infers Q as `decompose` does, and works under `jax.jit`, `jax.vmap` and `jax.grad`, through that inference.
        """
        with engine_settings():
            return TermsFunction(self.state(X), X, granularity, keep)

    def scores(self, X: Any, keep: Keep = ()) -> Terms:
        """Fisher scores: each sample's gradient of -F in unconstrained coordinates, such as logits."""
        return scores_all([self], X, keep)[0]

    def posterior(self, X: Any, distributions: bool = False, variables: Sequence[str] | None = None) -> dict[str, Any]:
        """By latent, (samples, plates..., own axes): probabilities of states, or means. A list if lengths differ.

        Args:
            distributions: Give NumPyro distributions instead.
            variables: Only these.
        """
        with engine_settings():
            return marginals(self.state(X), X, variables, "parameters" if distributions else "means")

    def most_probable(self, X: Any, variables: Sequence[str] | None = None) -> dict[str, Any]:
        """The jointly most probable states of each discrete block of Q: Viterbi's path on a chain."""
        with engine_settings():
            return marginals(self.state(X), X, variables, "states")

    def lengths(self, X: Any) -> np.ndarray:
        """The number of observed elements in each sample's plates, counts included."""
        with engine_settings():
            schema = self.state(X).schema
            return np.concatenate(list(map_batches(X, lambda batch: schema.encode(batch).sample_lengths())))

    def sample(
        self, n: int, sizes: Mapping[str, int] | None = None, random_state: Seed = None, given: Any = None
    ) -> dict[str, np.ndarray]:
        """Draw every variable of `n` samples.

        Args:
            sizes: The plates' lengths.
            given: The `fd.given` inputs, and values to hold any other variables at. A variable can be held only if all
                the random variables that it depends on are held too.
        """
        if not isinstance(n, int | np.integer) or n < 1:
            raise ValueError(f"n must be a whole number from 1; got {n!r}.")
        with engine_settings():
            state = self.state() if self._known is None else self._known.state_without_data(sizes, given, self._state)
            return draw_samples(state, int(n), dict(sizes or {}), given, generator(random_state))

    @lists_its_options("Fitted.partial_fit")
    def partial_fit(
        self,
        X: Any,
        decay: float = STEPWISE_DECAY,
        sweeps: int = STEPWISE_SWEEPS,
        *,
        fixed: Sequence[str] | None = None,
        smoothing: float | None = None,
        sample_weight: ArrayLike | None = None,
        distributed: bool = Options.distributed,
    ) -> Fitted[ModelType]:
        """A new fit, after one step of stepwise EM on this batch. `history` gains the batch's F before the step.

        The statistics move toward the batch's by (its share of all samples so far) ** `decay`, so 1 forgets nothing.
        The other options are those of `Model.fit`. `fixed` and `smoothing` stay as this fit has them, if they are None.
        """
        if fixed is None:
            fixed = self._run.fixed
        if smoothing is None:
            smoothing = self._run.smoothing
        options = Options.among(locals())
        return Fitted(self.model, fit_batch(self.state(X), X, options, decay))

    def save(self, path: FilePath) -> None:
        """Write the fit to one file, whole or not at all. `fd.load` reads it."""
        if self._known is not None and self._state is None:
            raise DataError(
                "Known parameters have no categories or sizes to save until they have seen data. "
                "Call free_energy(X) first."
            )
        save_fits(path, [self.state()])

    def __reduce__(self) -> tuple[Any, ...]:
        if self._known is None:
            return _restore, (self.model, *pickled(self.state()))
        given = self._known.options
        options = {
            "dtype": np.dtype(given.dtype).name,
            "infer_sweeps": given.infer_sweeps,
            "infer_tol": given.infer_tol,
        }
        state = None if self._state is None else pickled(self._state)
        return _restore_known, (self.model, self._known.values, options, state)

    def __repr__(self) -> str:
        return f"Fitted({self.model!r}, {self.n_iter} steps)"


def free_energy_all(fits: Sequence[Fitted], X: Any) -> np.ndarray:
    """(samples, fits): the free energies under fits that one call of `fit_groups` made. `X` is read once for all."""
    return free_energies_under([fit.state(X) for fit in fits], X)


def decompose_all(fits: Sequence[Fitted], X: Any, granularity: Granularity = "state", keep: Keep = ()) -> list[Terms]:
    """Each fit's terms, for fits that one call of `fit_groups` made."""
    return terms_under([fit.state(X) for fit in fits], X, granularity, keep)


def scores_all(fits: Sequence[Fitted], X: Any, keep: Keep = ()) -> list[Terms]:
    """Each fit's Fisher scores, for fits that one call of `fit_groups` made."""
    return scores_under([fit.state(X) for fit in fits], X, keep)


def _restore(model: Declared, header: Record, arrays: list[np.ndarray]) -> Fitted:
    """Unpickle a fit. Pickles name this function."""
    return _unless_forked(model, lambda: Fitted(model, unpickled(model.declaration, header, arrays)))


def _restore_known(
    model: Declared,
    params: ParameterValues,
    options: Options | Mapping[str, Any],
    state: tuple[Record, list[np.ndarray]] | None = None,
) -> Fitted:
    """Unpickle a fit from `with_params`. Pickles name this function, and those of release 0.1.0 hold `Options`."""

    def restore() -> Fitted:
        checked = options if isinstance(options, Options) else Options(**options)
        known = KnownParameters.checked(model.declaration, params, checked)
        return Fitted(model, None if state is None else unpickled(model.declaration, *state), known)

    return _unless_forked(model, restore)


def _unless_forked(model: Declared, restore: Callable[[], Fitted]) -> Fitted:
    with ExitStack() as stack:
        try:
            stack.enter_context(engine_settings())
        except RuntimeError as error:
            return _Unusable(model, error)
        return restore()


class _Unusable(Fitted):
    """A fit that was unpickled in a forked process, where JAX cannot run. Each use raises the error that says so.

    Raising it during unpickling would kill a pool's worker, and leave the pool waiting for ever.
    """

    def __init__(self, model: Declared, error: RuntimeError) -> None:
        super().__init__(model, None)
        self._error = error

    def state(self, X: Any = None) -> FitState:
        raise self._error

    def __repr__(self) -> str:
        return f"Fitted({self.model!r}, in a forked process)"
