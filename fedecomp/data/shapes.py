"""Matching the shape of the user's arrays to the axes that the model declares for an input."""

from fedecomp.data.inputs import Axes
from fedecomp.errors import DataError


def shape_of_each(name: str, axes: Axes, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of one sample of an array that holds all samples."""
    lacks_an_axis = len(shape) == len(axes.names)
    if lacks_an_axis and len(shape) <= 2:
        if axes.counts:
            several = f"X[:, None] for {shape[0]} samples"
        else:
            several = f"X[..., None] for {shape[0]} samples with one {axes.names[-1]!r} each"
        raise DataError(
            f"Input {name!r} is declared as {declared_shape(axes)}, so an array of shape {shape} is ambiguous. "
            f"Pass [X] or X[None] for one sample, or {several}."
        )
    return shape_of_one(name, axes, shape[1:], None)


def shape_of_one(name: str, axes: Axes, shape: tuple[int, ...], row: int | None) -> tuple[int, ...]:
    """A sample's shape with the declared number of axes. A last axis of length 1 is added or dropped.

    `row` is the sample's position, for a message, or None if all samples have this shape.
    """
    rank = len(axes.names)
    if len(shape) == rank:
        return shape
    if shape[rank:] == (1,):
        return shape[:-1]
    if shape and len(shape) == rank - 1 and not axes.counts:
        return (*shape, 1)
    which = "each sample" if row is None else f"sample {row}"
    found = f"has shape {shape}" if shape else "is a single value"
    raise DataError(
        f"Input {name!r} is declared as {declared_shape(axes)}, but {which} {found}. Reshape the data, or name "
        "its axes in fd.model(data=...). The first axis is the sample; for one sample, pass [sample]."
    )


def declared_shape(axes: Axes) -> str:
    """The axes for a message, such as "(samples, time, channel)"."""
    names = (*axes.names[:-1], "categories") if axes.counts else axes.names
    return f"({', '.join(('samples', *names))})"


def uneven_rows(name: str, axes: Axes, row: int | None) -> DataError:
    """The error for a sample that is not rectangular."""
    which = "" if row is None else f" in sample {row}"
    return DataError(
        f"Input {name!r} has rows of different lengths{which}. It is declared as {declared_shape(axes)}, and each "
        "sample must be rectangular: pad the short rows with NaN or None, or name the axis in fd.model(data=...)."
    )
