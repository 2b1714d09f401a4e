"""Train an HMM's parameters for the labels of scikit-learn's digits, by gradients through inference.

python examples/discriminative.py

One HMM reads each image row by row, and a linear classifier reads its terms. That classifier is trained twice, in the
same way: alone on the terms that EM left, and together with the HMM.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from fedecomp.models import gaussian_hmm
from numpyro.distributions import biject_to, constraints
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

STEPS, RATE = 300, 0.03

digits = load_digits()
X, X_test, y, y_test = train_test_split(
    digits.images, digits.target, test_size=0.5, stratify=digits.target, random_state=0
)
fitted = gaussian_hmm(8, "spherical").fit(X, random_state=0)
terms, test_terms = fitted.terms_function(X), fitted.terms_function(X_test)

# Optax moves unconstrained numbers, which these maps turn into valid parameters.
supports = {"start": constraints.simplex, "transition": constraints.simplex, "scale": constraints.positive}
maps = {name: biject_to(supports.get(name, constraints.real)) for name in fitted.params}
first = terms(fitted.params)
centre, spread = first.mean(0), first.std(0) + 1


def logits(weights, terms):
    params = {name: maps[name](free) for name, free in weights["hmm"].items()}
    return (terms(params) - centre) / spread @ weights["slopes"] + weights["offsets"]


def accuracy_after_training(trained):
    """The HMM's parameters that are not `trained` stay as EM left them."""
    weights = {
        "hmm": {name: maps[name].inv(fitted.params[name]) for name in trained},
        "slopes": jnp.zeros((first.shape[1], 10)),
        "offsets": jnp.zeros(10),
    }
    optimiser = optax.adam(RATE)

    def loss(weights):
        return optax.softmax_cross_entropy_with_integer_labels(logits(weights, terms), y).mean()

    @jax.jit
    def step(weights, state):
        updates, state = optimiser.update(jax.grad(loss)(weights), state)
        return optax.apply_updates(weights, updates), state

    state = optimiser.init(weights)
    for _ in range(STEPS):
        weights, state = step(weights, state)
    return np.mean(logits(weights, test_terms).argmax(1) == y_test)


print(f"held-out accuracy with EM's parameters: {accuracy_after_training([]):.1%}")
print(f"and with those trained for the labels:  {accuracy_after_training(fitted.params):.1%}")
