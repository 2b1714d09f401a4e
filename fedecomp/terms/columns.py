"""Features with names."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike
from scipy.sparse import csr_array

if TYPE_CHECKING:
    import pandas


class Place(dict[str, int]):
    """A dict that cannot be changed, since equal requests share their columns."""

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("A column's `at` cannot be changed. Change a copy: dict(column.at).")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Place, (dict(self),)


@dataclass(frozen=True)
class Column:
    """One term.

    Attributes:
        kind: "entropy" (E[log Q]), "cross_entropy" (-E[log p]), "total" (both), or "score" (a gradient).
        factor: The factor, or for a score the parameter; None where factors are added up.
        at: The index along each variable or axis that the term is split by.
    """

    kind: str
    factor: str | None
    at: Mapping[str, int]

    def __post_init__(self) -> None:
        object.__setattr__(self, "at", Place(self.at))

    def __hash__(self) -> int:
        return hash((self.kind, self.factor, frozenset(self.at.items())))

    def __str__(self) -> str:
        where = ", ".join(f"{name}={index}" for name, index in self.at.items())
        return self.kind + (f"({self.factor})" if self.factor else "") + (f"[{where}]" if where else "")


class Terms:
    """`values`, (samples, columns), with the name of each column.

    A name is a `Column`, or after `group` any key. `columns` may be a function that lists them on first use.
    """

    def __init__(self, values: np.ndarray, columns: Sequence[Any] | Callable[[], Sequence[Any]]) -> None:
        self.values, self._columns = values, columns

    @cached_property
    def columns(self) -> list[Any]:
        return list(self._columns() if callable(self._columns) else self._columns)

    def group(self, key: Callable[[Any], Hashable]) -> Terms:
        """Add up the columns that have the same key. The keys, in order of first appearance, are the new columns."""
        keys: dict[Hashable, int] = {}
        targets = [keys.setdefault(key(column), len(keys)) for column in self.columns]
        # (columns, keys), with one 1 in each row.
        members = csr_array((np.ones(len(targets), self.values.dtype), targets, np.arange(len(targets) + 1)))
        return Terms(self.values @ members, list(keys))

    def to_frame(self) -> pandas.DataFrame:
        """The values, with each column named by its text."""
        import pandas

        return pandas.DataFrame(self.values, columns=[str(column) for column in self.columns])

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.values, dtype, copy=copy)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Terms, (self.values, self.columns)

    def __repr__(self) -> str:
        samples, columns = self.values.shape
        return f"Terms({samples} samples, {columns} columns)"
