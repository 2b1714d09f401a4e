"""Ready-made models. Each is a declaration in the public language and holds no inference code."""

from .factors import factor_analyser_mixture, linear_dynamical_system, ppca, switching_dynamical_system
from .hmms import autoregressive_hmm, categorical_hmm, gaussian_hmm, input_output_hmm, mixture_hmm
from .images import grid_mixture, pim
from .mixtures import bayesian_gaussian_mixture, gaussian_mixture, latent_class, student_t_mixture
from .networks import discrete_network
from .parallel_chains import coupled_hmm, factorial_hmm
from .topics import lda, plsa

__all__ = [
    "autoregressive_hmm",
    "bayesian_gaussian_mixture",
    "categorical_hmm",
    "coupled_hmm",
    "discrete_network",
    "factor_analyser_mixture",
    "factorial_hmm",
    "gaussian_hmm",
    "gaussian_mixture",
    "grid_mixture",
    "input_output_hmm",
    "latent_class",
    "lda",
    "linear_dynamical_system",
    "mixture_hmm",
    "pim",
    "plsa",
    "ppca",
    "student_t_mixture",
    "switching_dynamical_system",
]
