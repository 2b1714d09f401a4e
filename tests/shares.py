"""One fit, made on several devices or as one of two processes: `shares.py OUTPUT [ADDRESS RANK]`."""

import sys

import jax
import numpy as np

from fedecomp import models

_rng = np.random.default_rng(0)
# The first process's share lacks the symbol "d", and only the second's has gaps.
SEQUENCES = [list(_rng.choice(list("abc" if i < 40 else "abcd"), _rng.integers(5, 60))) for i in range(600)]
SEQUENCES[-1][2] = None
START = {"start": [0.4, 0.6], "transition": _rng.dirichlet([1, 1], 2), "emission": _rng.dirichlet([1] * 4, 2)}


def fit(sequences):
    return models.categorical_hmm(2).fit(sequences, init=START, max_iter=5, tol=0)


def main(output, address=None, rank=None):
    if address is None:
        assert jax.local_device_count() == 4
        return fit(SEQUENCES).save(output)
    jax.distributed.initialize(
        address, 2, int(rank), coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    share = SEQUENCES[40:] if int(rank) else SEQUENCES[:40]
    own_start = models.categorical_hmm(2).fit(share, max_iter=2, tol=0)
    assert own_start.history[1] <= own_start.history[0]
    return fit(share).save(output)


if __name__ == "__main__":
    main(*sys.argv[1:])
