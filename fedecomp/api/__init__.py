"""`Model` and `Fitted`: what users hold."""

from fedecomp.api.fitted import Fitted, decompose_all, free_energy_all, scores_all
from fedecomp.api.model import Model, model
from fedecomp.terms import Column, Terms

__all__ = ["Column", "Fitted", "Model", "Terms", "decompose_all", "free_energy_all", "model", "scores_all"]
