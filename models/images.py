"""Models of images and of grids of descriptors."""

from numpyro.distributions import Categorical, Gamma, Normal
from numpyro.distributions.constraints import positive, simplex

import fedecomp as fd

from .emissions import gaussians


@fd.model(data={"x": "row column channel"}, q=fd.mean_field())
def pim(parts: int) -> None:
    """The probabilistic index map of Jojic and Caspi: images share a `layout` of parts, but not their colours.

    Each image draws a palette (a `colour` and a `precision` for each part and channel). Each pixel draws its part `s`
    by the layout at its place, and its value from that part's entry in the palette.
    Data: an array of (samples, rows, columns, channels), or (samples, rows, columns) for grey images.
    """
    palette = (parts, fd.size("channel"))
    layout = fd.param("layout", (fd.size("row"), fd.size("column"), parts), simplex)
    colour = fd.latent("colour", Normal(fd.param("hue", palette), fd.param("spread", palette, positive)))
    precision = fd.latent("precision", Gamma(fd.param("shape", palette, positive), fd.param("rate", palette, positive)))
    with fd.plate("row") as i, fd.plate("column") as j:
        s = fd.latent("s", Categorical(layout[i, j]))
        fd.observe("x", Normal(colour[s], precision[s] ** -0.5))


@fd.model(data={"x": "row column channel"})
def grid_mixture(components: int) -> None:
    """Each cell of a grid draws a component `z` by `weight`, and its descriptor from that diagonal Gaussian.

    The model ignores position; `keep={"row": 4, "column": 4}` puts it back into the terms. Data: an array of
    (samples, rows, columns, channels), or a list of (rows, columns, channels) arrays of any heights and widths.
    """
    weight = fd.param("weight", (components,), simplex)
    emission = gaussians(components, "diag")
    with fd.plate("row"), fd.plate("column"):
        z = fd.latent("z", Categorical(weight))
        fd.observe("x", emission(z))
