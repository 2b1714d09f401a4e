"""Making figures. matplotlib is imported on first use, so the package works without it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def grid(rows: int, columns: int, size: tuple[float, float], **options: Any) -> tuple[Any, Any]:
    """A figure of `size` inches, and its (rows, columns) array of axes."""
    from matplotlib import pyplot

    return pyplot.subplots(rows, columns, figsize=size, squeeze=False, layout="constrained", **options)


def single(ax: Axes | None, size: tuple[float, float] = (6.4, 4.2)) -> Any:
    """The axes given, or those of a new figure."""
    return grid(1, 1, size)[1][0, 0] if ax is None else ax


def open_frame(ax: Any) -> None:
    ax.spines[["top", "right"]].set_visible(False)


def place(at: dict[str, int], without: Any = ()) -> str:
    """A column's states and positions, as in "z=1, time=2"."""
    return ", ".join(f"{name}={index}" for name, index in at.items() if name not in without)


def term_name(column: Any) -> str:
    """A column's kind and factor, as in "cross-entropy x"."""
    return f"{column.kind.replace('_', '-')} {column.factor or ''}".strip()
