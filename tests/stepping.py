"""Hooks into the steps of EM."""

import numpy as np

from fedecomp.execution import corpus
from fedecomp.learning import descent, restarts
from fedecomp.learning.descent import Descent


def on_executor(monkeypatch):
    """Small jobs too take their passes one at a time, as large ones do."""
    monkeypatch.setattr(corpus, "_is_small_job", lambda _: False)


def count_steps(monkeypatch, interrupt_at=None):
    """A list that gains an entry for each EM step. Ctrl-C comes once, in place of the step after `interrupt_at`."""
    take, steps, interrupts = Descent._take_passes, [], [interrupt_at]

    def counting(self, limits):
        if len(steps) in interrupts:
            interrupts.clear()
            raise KeyboardInterrupt
        before = len(self.history)
        take(self, limits)
        steps.extend(self.history[before:])

    monkeypatch.setattr(Descent, "_take_passes", counting)
    if interrupt_at is not None:
        monkeypatch.setattr(restarts, "RECENT", 1)
    return steps


def raise_step(monkeypatch, step, nats):
    """That step of each run ends `nats` above the one before."""
    on_executor(monkeypatch)
    after_pass = descent.after_pass

    def spoilt(work, acceleration, state, found, limits):
        if state.record.steps == step - 1 and not state.proposal.repeats:
            found = found._replace(objective=np.asarray(state.record.objective + nats))
        return after_pass(work, acceleration, state, found, limits)

    monkeypatch.setattr(descent, "after_pass", spoilt)
