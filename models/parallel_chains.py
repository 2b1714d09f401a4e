"""Several hidden chains side by side, named `z0`, `z1`, ..."""

from jax import Array
from numpyro.distributions import Categorical, Normal
from numpyro.distributions.constraints import positive, simplex

import fedecomp as fd


def _names(chains: int) -> list[str]:
    return [f"z{c}" for c in range(chains)]


def _chain(name: str, parents: list[str], start: Array, transition: Array) -> Array:
    """Declare a chain whose next state depends on the last states of `parents`, one axis of `transition` each."""
    return fd.latent(
        name, Categorical(start), then=lambda last: Categorical(transition[tuple(last[parent] for parent in parents)])
    )


@fd.model(data={"x": "time channel"}, q=lambda chains, states: fd.mean_field(*map(fd.chain, _names(chains))))
def factorial_hmm(chains: int, states: int) -> None:
    """Independent Markov chains each add their state's mean to `x`, which has Gaussian noise on top.

    Q has one block for each chain, so the cost is linear in their number.
    Data: an array of (samples, time, channels), or a list of (time, channels) arrays of any lengths.
    """
    channels = fd.size("channel")
    start = [fd.param(f"start{c}", (states,), simplex) for c in range(chains)]
    transition = [fd.param(f"transition{c}", (states, states), simplex) for c in range(chains)]
    mean = [fd.param(f"mean{c}", (states, channels)) for c in range(chains)]
    scale = fd.param("scale", (channels,), positive)
    with fd.plate("time"):
        z = [_chain(name, [name], start[c], transition[c]) for c, name in enumerate(_names(chains))]
        fd.observe("x", Normal(sum(mean[c][z[c]] for c in range(chains)), scale))


@fd.model(
    data=lambda chains, states: {f"x{c}": f"time channel{c}" for c in range(chains)},
    q=lambda chains, states: fd.mean_field(fd.chain(*_names(chains))),
)
def coupled_hmm(chains: int, states: int) -> None:
    """Each chain emits its own Gaussian stream, and its next state depends on the last states of all the chains.

    Q is exact over `states ** chains` joint states. Data: a dict with "x0", "x1", ..., each an array of
    (samples, time, channels) or a list of (time, channels) arrays. Streams share their lengths, not their channels.
    """
    names = _names(chains)
    start = [fd.param(f"start{c}", (states,), simplex) for c in range(chains)]
    transition = [fd.param(f"transition{c}", (states,) * (chains + 1), simplex) for c in range(chains)]
    mean = [fd.param(f"mean{c}", (states, fd.size(f"channel{c}"))) for c in range(chains)]
    scale = [fd.param(f"scale{c}", (states, fd.size(f"channel{c}")), positive) for c in range(chains)]
    with fd.plate("time"):
        for c, name in enumerate(names):
            z = _chain(name, names, start[c], transition[c])
            fd.observe(f"x{c}", Normal(mean[c][z], scale[c][z]))
