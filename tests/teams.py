"""Failures and checkpoints in one of two processes: `teams.py FOLDER ADDRESS RANK`."""

import functools
import shutil
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from stepping import count_steps

import fedecomp as fd
from fedecomp import models, storage
from fedecomp.execution.passes import Expectation

COUNTS = np.random.default_rng(0).poisson(2.0, size=(30, 5))
START = {"words": np.random.default_rng(1).dirichlet(np.ones(5), 2)}


def failing(function, call, error):
    """`function`, except that its nth call raises."""
    calls = []

    def wrapped(*arguments, **keywords):
        calls.append(None)
        if len(calls) == call:
            raise error
        return function(*arguments, **keywords)

    return wrapped


def main(folder, address, rank):
    jax.distributed.initialize(
        address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    share, steps = COUNTS[10:] if rank else COUNTS[:10], count_steps(pytest.MonkeyPatch())
    own, pending, older = (folder / f"fit.process{rank}{end}" for end in ("", ".pending", ".older"))

    def fit(max_iter, X=share, **options):
        steps.clear()
        return models.lda(2).fit(X, init=START, max_iter=max_iter, tol=0, **options)

    def resumes(max_iter, new_steps):
        assert_allclose(fit(max_iter, checkpoint=folder / "fit").history, whole[:max_iter], rtol=1e-12)
        assert len(steps) == new_steps and not pending.exists()

    whole = fit(9).history

    # An E-step fails in one process. Both get its error, and store the step before.
    with pytest.MonkeyPatch.context() as patch:
        if rank == 1:
            patch.setattr(Expectation, "_run_part", failing(Expectation._run_part, 8, MemoryError("No room.")))
        with pytest.raises(MemoryError, match=r"^In process 1: No room\.$"):
            fit(9, checkpoint=folder / "fit")
    assert (fd.load(own).n_iter, fd.load(own).stop_reason) == (2, "unfinished")
    resumes(3, 1)

    # One cannot write, so the other's newer file stays pending.
    with pytest.MonkeyPatch.context() as patch:
        if rank == 0:
            patch.setattr(storage, "write", failing(storage.write, 1, OSError("The disk is full.")))
        with pytest.raises(OSError, match="In process 0: The disk is full"):
            fit(4, checkpoint=folder / "fit")
    resumes(5, 2)

    # Both had written, and one was killed before its file took the last one's place.
    shutil.copy(own, older)
    resumes(6, 1)
    if rank == 1:
        own.replace(pending)
        shutil.copy(older, own)
    resumes(7, 1)

    with pytest.raises(fd.FormatError, match=r"In process 1: .*other data"):
        fit(8, X=share + rank, checkpoint=folder / "fit")

    if rank == 0:
        shutil.copy(older, own)
    with pytest.warns(RuntimeWarning, match="no checkpoints of the same step"):
        resumes(9, 9)

    # Under an exact Q, files of different steps are enough: all go on from the furthest.
    exact = functools.partial(models.gaussian_mixture(2).fit, share, tol=0, random_state=0)
    expected, own = exact(max_iter=6).history, folder / f"exact.process{rank}"
    exact(max_iter=2, checkpoint=folder / "exact")
    shutil.copy(own, older)
    exact(max_iter=4, checkpoint=folder / "exact")
    if rank == 0:
        shutil.copy(older, own)
    steps.clear()
    assert_allclose(exact(max_iter=6, checkpoint=folder / "exact").history, expected, rtol=1e-12)
    assert len(steps) == 2


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
