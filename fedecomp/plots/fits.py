"""Pictures of a fit: its history, its parameters and posteriors as maps, and a sample's terms."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fedecomp.api import Fitted
from fedecomp.errors import DeclarationError, LimitError
from fedecomp.plots.canvas import figure_of, grid, open_frame, place, single, term_name

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.image import AxesImage

    from fedecomp.terms import Terms

# One grey or colour picture for each sample.
Pictures = np.ndarray | Sequence[np.ndarray]

MOST_PANELS = 400
MOST_BARS = 40
GREY = "0.6"
KIND_COLOURS = {"entropy": "C1", "cross_entropy": "C0"}


def history(
    fits: Fitted | Sequence[Fitted], labels: Iterable[object] | None = None, *, ax: Axes | None = None
) -> Figure:
    """The training objective at each step of one fit or of several, such as an estimator's `models_`."""
    axes = single(ax)
    for fit, label in _labelled(fits, labels):
        axes.plot(np.arange(1, len(fit.history) + 1), fit.history, marker=".", markersize=4, label=label)
    axes.set(xlabel="step", ylabel="free energy (nats)")
    axes.locator_params(axis="x", integer=True)
    open_frame(axes)
    if labels is not None:
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return figure_of(axes)


def terms(terms: Terms, sample: int = 0, *, ax: Axes | None = None) -> Figure:
    """One sample's terms as bars. Of more than 40, the largest are shown, and one bar for the sum of the rest."""
    values = terms.values[sample]
    shown = np.sort(np.argsort(-np.abs(values), kind="stable")[:MOST_BARS])
    names = [str(terms.columns[i]) for i in shown]
    lengths = [values[i] for i in shown]
    # The columns that `Terms.group` gives have no kind.
    colours = [KIND_COLOURS.get(getattr(terms.columns[i], "kind", ""), GREY) for i in shown]
    if len(shown) < len(values):
        names.append(f"{len(values) - len(shown)} others")
        lengths.append(np.delete(values, shown).sum())
        colours.append(GREY)
    axes = single(ax, (7, 1.2 + 0.22 * len(names)))
    axes.barh(range(len(names)), lengths, color=colours, tick_label=names)
    axes.axvline(0, color="black", linewidth=0.8)
    axes.set(xlabel="nats", title=f"sample {sample}: sum {values.sum():.5g}", ylim=(len(names) - 0.4, -0.6))
    open_frame(axes)
    return figure_of(axes)


def parts(
    fits: Fitted | Sequence[Fitted],
    name: str,
    labels: Iterable[object] | None = None,
    *,
    axis: int = -1,
    shape: Sequence[int] | None = None,
) -> Figure:
    """A parameter as images (Fig. 2A): one row per fit, and one column per index of `axis`.

    A matrix is one image, unless `shape` is given to fold each of its slices along `axis` into one.
    """
    labelled = _labelled(fits, labels)
    rows = [_images(_pick(fit.params, name, "parameter"), name, axis, shape) for fit, _ in labelled]
    titles = [f"{name} {k}" for k in range(len(rows[0]))] if len(rows[0]) > 1 else [name]
    return _mosaic(rows, [label for _, label in labelled], titles, name)


def posterior(fitted: Fitted, X: Any, name: str, *, images: Pictures | None = None) -> Figure:
    """Each sample's posterior of a latent as images (Fig. 2A): one row per sample, and one column per state.

    `images`, one grey or colour picture per sample, are shown at the left. Under a single plate, such as time, a
    sample is one image of states by elements.
    """
    found = [np.asarray(values) for values in _pick(fitted.posterior(X), name, "latent")]
    rows = [_images(values.T if values.ndim == 2 else values, name, -1, None) for values in found]
    titles = [f"Q({name}={k})" for k in range(len(rows[0]))] if found[0].ndim == 3 else [f"Q({name})"]
    return _mosaic(rows, [f"sample {index}" for index in range(len(rows))], titles, f"Q({name})", images)


def term_maps(terms: Terms, plates: str | Sequence[str], sample: int = 0) -> Figure:
    """One sample's terms over the one or two `plates` that `decompose` kept (Fig. 2B).

    Each kind and factor is a row with its own colour scale. Terms that lack the plates are left out.
    """
    plates = (plates,) if isinstance(plates, str) else tuple(plates)
    cells: dict[str, dict[str, dict[tuple[int, ...], float]]] = {}
    for column, value in zip(terms.columns, terms.values[sample], strict=True):
        if all(plate in column.at for plate in plates):
            panel = cells.setdefault(term_name(column), {}).setdefault(place(column.at, plates), {})
            panel[tuple(column.at[plate] for plate in plates)] = value
    if not cells or len(plates) not in (1, 2):
        raise DeclarationError(f"Expected one or two plates that decompose(..., keep=) kept; got {plates}.")
    maps = {term: {title: _dense(panel) for title, panel in panels.items()} for term, panels in cells.items()}
    if len(plates) == 1:
        return _strips(maps, plates[0])
    figure, axes = _panels(len(maps), max(map(len, maps.values())), extra=(1.3, 0.3 * len(maps)))
    for row, (term, panels) in zip(axes, maps.items(), strict=True):
        scale = _scale(list(panels.values()))
        for ax, (title, image) in zip(row, panels.items(), strict=False):
            drawn = _show(ax, image, **scale)
            ax.set_title(title, fontsize="small")
        row[0].set_ylabel(term, fontsize="small")
        figure.colorbar(drawn, ax=row, label="nats", aspect=10)
    return figure


def _strips(maps: Mapping[str, Mapping[str, np.ndarray]], plate: str) -> Figure:
    """For each term, one image of its states by the plate's elements."""
    figure, axes = grid(len(maps), 1, (8, 0.5 + 1.5 * len(maps)), sharex=True)
    for ax, (term, panels) in zip(axes[:, 0], maps.items(), strict=True):
        drawn = ax.imshow(np.array(list(panels.values())), aspect="auto", interpolation="nearest")
        ax.set_yticks(range(len(panels)), list(panels), fontsize="small")
        ax.set_title(term, fontsize="medium")
        figure.colorbar(drawn, ax=ax, label="nats", aspect=10)
    ax.set_xlabel(plate)
    ax.locator_params(axis="x", integer=True)
    return figure


def _dense(cells: Mapping[tuple[int, ...], float]) -> np.ndarray:
    indices = np.array(list(cells)).T
    image = np.full(indices.max(axis=1) + 1, np.nan)
    image[tuple(indices)] = list(cells.values())
    return image


def _labelled(fits: Fitted | Sequence[Fitted], labels: Iterable[object] | None) -> list[tuple[Fitted, str]]:
    listed = [fits] if isinstance(fits, Fitted) else list(fits)
    names = [""] * len(listed) if labels is None else [str(label) for label in labels]
    if len(names) != len(listed):
        raise ValueError(f"Expected one label for each of the {len(listed)} fits; got {len(names)}.")
    return list(zip(listed, names, strict=True))


def _pick(values: Mapping[str, Any], name: str, role: str) -> Any:
    if name not in values:
        raise DeclarationError(f"The model has no {role} {name!r}; it has {', '.join(map(repr, values))}.")
    return values[name]


def _images(values: np.ndarray, name: str, axis: int, shape: Sequence[int] | None) -> np.ndarray:
    """An array as (panels, height, width)."""
    if shape is not None:
        return np.moveaxis(values, axis, 0).reshape(values.shape[axis], *shape)
    if values.ndim > 3:
        raise ValueError(f"{name!r} has shape {values.shape}; an image has two axes, and a third runs over the panels.")
    return np.moveaxis(values, axis, 0) if values.ndim == 3 else np.atleast_2d(values)[None]


def _panels(
    rows: int, columns: int, extra: tuple[float, float], panel: tuple[float, float] = (1.3, 1.3)
) -> tuple[Figure, np.ndarray]:
    """A grid of hidden axes, with `extra` inches for labels and colour bars."""
    if rows * columns > MOST_PANELS:
        raise LimitError(f"{rows} by {columns} images are too many to draw; ask for at most {MOST_PANELS}.")
    figure, axes = grid(rows, columns, (columns * panel[0] + extra[0], rows * panel[1] + extra[1]))
    for ax in axes.flat:
        ax.set_axis_off()
    return figure, axes


def _scale(images: Sequence[np.ndarray]) -> dict[str, float]:
    return {"vmin": min(np.nanmin(image) for image in images), "vmax": max(np.nanmax(image) for image in images)}


def _show(ax: Axes, image: np.ndarray, **options: Any) -> AxesImage:
    ax.set_axis_on()
    ax.set(xticks=[], yticks=[])
    return ax.imshow(image, interpolation="nearest", aspect="auto" if _is_wide(image) else "equal", **options)


def _is_wide(image: np.ndarray) -> bool:
    return image.shape[1] > 4 * image.shape[0]


def _mosaic(
    rows: list[np.ndarray], labels: list[str], titles: list[str], unit: str, pictures: Pictures | None = None
) -> Figure:
    """Rows of images on one grey scale, each after its picture if there are any."""
    offset = 0 if pictures is None else 1
    panel = (6 / len(titles) ** 0.5, 0.9) if _is_wide(rows[0][0]) else (1.0, 1.0)
    figure, axes = _panels(len(rows), offset + len(titles), (1.3, 0.4), panel)
    scale = _scale(rows)
    for index, images in enumerate(rows):
        if pictures is not None:
            _show(axes[index, 0], np.squeeze(pictures[index]), cmap="gray")
        for ax, image in zip(axes[index, offset:], images, strict=True):
            drawn = _show(ax, image, cmap="gray", **scale)
        axes[index, 0].set_ylabel(labels[index], fontsize="small")
    for ax, title in zip(axes[0, offset:], titles, strict=True):
        ax.set_title(title, fontsize="small")
    figure.colorbar(drawn, ax=axes, label=unit, aspect=10 * len(rows))
    return figure
