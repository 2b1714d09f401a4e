"""Small classification tasks for the tests of estimators, research and plots. Shared shapes share compiled code."""

import numpy as np


def blobs(samples, seed=0, spread=1.5, classes=3):
    """Each class is a mixture of two unit Gaussians in 3 dimensions, the same for every `samples`."""
    random = np.random.default_rng(seed)
    means = spread * random.normal(size=(classes, 2, 3))
    random = np.random.default_rng([seed, samples])
    codes = np.arange(samples) % classes
    X = means[codes, random.integers(2, size=samples)] + random.normal(size=(samples, 3))
    return X, np.array(["ant", "bee", "cow"])[codes]


def sequences(samples, seed=0):
    """Ragged two-channel sequences. The classes visit the same two states, and switch at different rates."""
    random = np.random.default_rng(seed)
    y = np.array(["calm", "jumpy"])[np.arange(samples) % 2]
    X = []
    for label in y:
        states = np.cumsum(random.random(random.integers(24, 33)) < (0.08 if label == "calm" else 0.6)) % 2
        X.append(4.0 * states[:, None] + random.normal(size=(len(states), 2)))
    return X, y
