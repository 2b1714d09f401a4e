"""The words with which a user declares a model and its Q."""

from fedecomp.language.declaration import Declaration, counts
from fedecomp.language.q import Block, MeanField, chain, joint, mean_field, point, posterior
from fedecomp.language.statements import Then, given, latent, listening, observe, param, plate, size

__all__ = [
    "Block",
    "Declaration",
    "MeanField",
    "Then",
    "chain",
    "counts",
    "given",
    "joint",
    "latent",
    "listening",
    "mean_field",
    "observe",
    "param",
    "plate",
    "point",
    "posterior",
    "size",
]
