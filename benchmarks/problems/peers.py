"""Other libraries' fits, with no option set but the model's own and a seed. Each returns parameters under our names."""

from typing import Any

import numpy as np
from sklearn import decomposition, mixture

from benchmarks.problems.draws import Params


def _rows(table: np.ndarray) -> np.ndarray:
    """Probabilities that sum to 1 along the last axis. A row of zeros, which no data reached, becomes even."""
    table = np.asarray(table, float) + 1e-300
    return table / table.sum(-1, keepdims=True)


def gaussian_mixture(X: np.ndarray, components: int, covariance: str = "diag") -> Params:
    fit = mixture.GaussianMixture(components, covariance_type=covariance, random_state=0).fit(X)
    spread = {"scale": fit.covariances_**0.5} if covariance == "diag" else {"covariance": fit.covariances_}
    return {"weight": fit.weights_, "mean": fit.means_, **spread}


def mlpack_mixture(X: np.ndarray, components: int) -> Params:
    from mlpack import gmm_train

    fit = gmm_train(gaussians=components, input_=X.copy(), seed=1)["output_model"].get_cpp_params()["GMM"]
    mean, covariance = (np.array([part[name] for part in fit["dists"]]) for name in ("mean", "covariance"))
    return {"weight": _rows(fit["weights"].ravel()), "mean": mean.reshape(components, -1), "covariance": covariance}


def bayesian_mixture(X: np.ndarray, components: int) -> Params:
    fit = mixture.BayesianGaussianMixture(n_components=components, random_state=0).fit(X)
    return {"weight": fit.weights_, "mean": fit.means_, "precision": fit.precisions_}


def _stepmix(X: np.ndarray, classes: int, measurement: str) -> tuple[np.ndarray, np.ndarray]:
    from stepmix import StepMix

    fit = StepMix(classes, measurement=measurement, random_state=0, progress_bar=0).fit(X).get_parameters()
    return fit["weights"], fit["measurement"]["pis"]


def latent_class(X: np.ndarray, classes: int) -> Params:
    weight, answers = _stepmix(X, classes, "categorical")
    return {"weight": weight, "answers": _rows(answers.reshape(classes, X.shape[1], -1))}


def bernoulli_mixture(X: np.ndarray, classes: int) -> Params:
    weight, chance = _stepmix(X, classes, "binary")
    return {"weight": weight, "chance": chance}


def ppca(X: np.ndarray, factors: int) -> Params:
    fit = decomposition.PCA(factors, random_state=0).fit(X)
    loading = fit.components_.T * (fit.explained_variance_ - fit.noise_variance_) ** 0.5
    return {"loading": loading, "mean": fit.mean_, "scale": fit.noise_variance_**0.5}


def factor_analysis(X: np.ndarray, factors: int) -> Params:
    fit = decomposition.FactorAnalysis(factors).fit(X)
    return {"loading": fit.components_.T, "mean": fit.mean_, "scale": fit.noise_variance_**0.5}


def plsa(X: Any, topics: int) -> Params:
    fit = decomposition.NMF(topics, solver="mu", beta_loss="kullback-leibler", random_state=0).fit(X)
    return {"words": _rows(fit.components_)}


def lda(X: Any, topics: int) -> Params:
    return {"words": _rows(decomposition.LatentDirichletAllocation(topics, random_state=0).fit(X).components_)}


def discrete_network(X: dict[str, np.ndarray], edges: list[tuple[str, str]], hidden: dict[str, int]) -> Params:
    import pandas as pd
    from pgmpy.models import DiscreteBayesianNetwork
    from pgmpy.parameter_estimator import DiscreteEM

    graph = DiscreteBayesianNetwork(edges, latents=set(hidden))
    fit = DiscreteEM(latent_card=hidden, seed=0, show_progress=False).fit(graph, pd.DataFrame(X))
    tables = {}
    for table in fit.parameters_:
        axes = [parent for parent, child in edges if child == table.variable] + [table.variable]
        tables[f"{table.variable}_table"] = _rows(table.values.transpose([table.variables.index(a) for a in axes]))
    return tables


def _hmmlearn(kind: str, X: Any, states: int, **options: Any) -> tuple[Any, Params]:
    from hmmlearn import hmm

    points = np.concatenate(X)
    fit = getattr(hmm, kind)(states, random_state=0, **options)
    fit.fit(points.reshape(len(points), -1), [len(x) for x in X])
    return fit, {"start": _rows(fit.startprob_), "transition": _rows(fit.transmat_)}


def gaussian_hmm(X: Any, states: int, covariance: str = "diag") -> Params:
    fit, chain = _hmmlearn("GaussianHMM", X, states, covariance_type=covariance)
    if covariance == "full":
        return {**chain, "mean": fit.means_, "covariance": fit.covars_}
    return {**chain, "mean": fit.means_, "scale": np.diagonal(fit.covars_, axis1=1, axis2=2) ** 0.5}


def categorical_hmm(X: Any, states: int, symbols: int) -> Params:
    fit, chain = _hmmlearn("CategoricalHMM", X, states, n_features=symbols)
    return {**chain, "emission": _rows(fit.emissionprob_)}


def deeptime_hmm(X: np.ndarray, states: int, symbols: int) -> Params:
    """Without its default constraint that the chain be reversible, which our model lacks."""
    from deeptime.markov.hmm import MaximumLikelihoodHMM, init

    start = init.discrete.random_guess(symbols, states, seed=0)
    fit = MaximumLikelihoodHMM(start, lagtime=1, reversible=False).fit_fetch(list(X.astype(np.int32)))
    tables = fit.initial_distribution, fit.transition_model.transition_matrix, fit.output_probabilities
    return dict(zip(("start", "transition", "emission"), map(_rows, tables), strict=True))


def mixture_hmm(X: Any, states: int, components: int) -> Params:
    fit, chain = _hmmlearn("GMMHMM", X, states, n_mix=components)
    return {**chain, "weight": _rows(fit.weights_), "mean": fit.means_, "scale": fit.covars_**0.5}


def poisson_hmm(X: Any, states: int) -> Params:
    fit, chain = _hmmlearn("PoissonHMM", X, states)
    return {**chain, "rate": fit.lambdas_[:, 0]}


def switching_regression(y: np.ndarray, x: np.ndarray) -> Params:
    from statsmodels.tsa.regime_switching.markov_regression import MarkovRegression

    fit = MarkovRegression(y, k_regimes=2, exog=x).fit()
    offset, slope, variance = np.split(fit.params[2:], [2, 4])
    transition = fit.regime_transition[..., 0].T
    return {"transition": transition, "offset": offset, "slope": slope, "scale": variance[0] ** 0.5}


def _components(y: np.ndarray, kind: str) -> np.ndarray:
    """Standard deviations, the observation's first. One that is estimated as 0 becomes a tiny positive number."""
    from statsmodels.tsa.statespace.structural import UnobservedComponents

    return np.maximum(UnobservedComponents(y, kind).fit(disp=False).params ** 0.5, 1e-6 * np.diff(y).std())


def local_level(y: np.ndarray) -> Params:
    scale, drift = _components(y, "local level")
    return {"scale": scale, "drift": drift}


def local_trend(y: np.ndarray) -> Params:
    scales = _components(y, "local linear trend")
    return {"scale": scales[0], "drift": scales[1:]}


def random_slopes(y: np.ndarray, x: np.ndarray) -> Params:
    """By maximum likelihood, which is what is compared. The default is restricted maximum likelihood."""
    from statsmodels.regression.mixed_linear_model import MixedLM

    design = np.stack([np.ones(x.size), x.ravel()], axis=1)
    fit = MixedLM(y.ravel(), design, np.arange(len(y)).repeat(y.shape[1]), exog_re=design).fit(reml=False)
    return {"beta": fit.fe_params, "covariance": fit.cov_re, "scale": fit.scale**0.5}


def zero_inflated(y: np.ndarray, x: np.ndarray) -> Params:
    from statsmodels.discrete.count_model import ZeroInflatedPoisson

    params = ZeroInflatedPoisson(y, np.c_[np.ones(len(x)), x]).fit(disp=False).params
    return {"idle": 1 / (1 + np.exp(-params[0])), "offset": params[1], "slope": params[2:]}
