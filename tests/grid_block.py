"""A kind of block from outside the package: a scalar latent as probabilities on a fixed grid."""

import jax
import numpy as np

from fedecomp.density.energy import expected_log_density
from fedecomp.density.state import LogTerm, Posterior
from fedecomp.inference.block import ContinuousBlock, Update
from fedecomp.plan import node_dim
from fedecomp.tensors import Tensor, plate_dims, safe_log

GRID, SPACING = np.linspace(-8, 8, 161, retstep=True)


class Grid(ContinuousBlock):
    word = "grid"
    nodes = len(GRID)

    @classmethod
    def claim(cls, request):
        return cls(request.names) if request.word == cls.word else None

    def values(self, variable, belief):
        return Tensor(GRID, (node_dim(variable.name),))

    def start(self, scope):
        return self._proportional_to(scope, Tensor(np.zeros(())))

    def optimise(self, scope, densities):
        """q is proportional to exp E[log P], where the expectation leaves this variable's nodes free."""
        (name,) = self.names
        nodes, plates = node_dim(name), scope.graph[name].plates
        terms = [term for density in densities for term in density.terms]
        log = expected_log_density(scope, terms, (nodes, *plate_dims(plates)), inside=plates, free=[nodes])
        return Update(self._proportional_to(scope, log))

    def log_q(self, scope, name):
        weights = scope.posterior.continuous[name]["weights"]
        return [LogTerm(weights.map(lambda weight: safe_log(weight / SPACING)))]

    def _proportional_to(self, scope, log):
        (name,) = self.names
        log = log.expand({node_dim(name): self.nodes} | self.elements(scope, name))
        return Posterior({name: {"weights": log.map(lambda log: jax.nn.softmax(log, axis=0))}})
