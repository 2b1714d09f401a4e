"""Making figures. matplotlib is imported on first use, so the package works without it."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from fedecomp.terms import Column

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def grid(rows: int, columns: int, size: tuple[float, float], **options: Any) -> tuple[Figure, np.ndarray]:
    """A figure of `size` inches, and its (rows, columns) array of axes. The options are `pyplot.subplots`'s."""
    from matplotlib import pyplot

    return pyplot.subplots(rows, columns, figsize=size, squeeze=False, layout="constrained", **options)


def single(ax: Axes | None, size: tuple[float, float] = (6.4, 4.2)) -> Axes:
    """The axes given, or those of a new figure."""
    if ax is not None:
        return ax
    _, axes = grid(1, 1, size)
    return axes[0, 0]


def figure_of(ax: Axes) -> Figure:
    return cast("Figure", ax.figure)


def open_frame(ax: Axes) -> None:
    ax.spines[["top", "right"]].set_visible(False)


def place(at: Mapping[str, int], without: Collection[str] = ()) -> str:
    """A column's states and positions, as in "z=1, time=2"."""
    return ", ".join(f"{name}={index}" for name, index in at.items() if name not in without)


def term_name(column: Column) -> str:
    """A column's kind and factor, as in "cross-entropy x"."""
    return f"{column.kind.replace('_', '-')} {column.factor or ''}".strip()
