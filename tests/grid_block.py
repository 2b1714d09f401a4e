"""A kind of block from outside the package. The architecture page shows the same one."""

import jax
import numpy as np

from fedecomp.density.state import LogTerm, Posterior
from fedecomp.inference.block import BlockUpdate, ContinuousBlock
from fedecomp.plan import node_dim
from fedecomp.tensors import Tensor, safe_log

GRID, SPACING = np.linspace(-8, 8, 161, retstep=True)


class Grid(ContinuousBlock):
    """One scalar latent, as probabilities on a fixed grid."""

    word, nodes = "grid", len(GRID)

    def values(self, variable, belief):
        return Tensor(GRID, (node_dim(variable.name),))

    def start(self, scope):
        (name,) = self.names
        return Posterior({name: {"weights": Tensor(np.full(self.nodes, 1 / self.nodes), (node_dim(name),))}})

    def optimise(self, scope, densities):
        """The best q is proportional to exp E[log P]."""
        (name,) = self.names
        log = self.at_nodes(scope, densities, name).astype(np.float64)
        return BlockUpdate(Posterior({name: {"weights": log.map(lambda x: jax.nn.softmax(x, axis=0))}}))

    def log_q(self, scope, name):
        return [LogTerm(scope.posterior.continuous[name]["weights"].map(lambda weight: safe_log(weight / SPACING)))]
