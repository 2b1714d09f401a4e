"""Data that comes in batches, because it is larger than memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from fedecomp.errors import DataError, NumericalError
from fedecomp.settings import users_settings

Result = TypeVar("Result")
Batches = Iterable[Any] | Callable[[], Iterable[Any]]
_END = object()


class Stream:
    """Batches that can be read again and again, in the same order. Each has any form that X can have."""

    def __init__(self, source: Batches) -> None:
        if isinstance(source, Iterator) or not (callable(source) or isinstance(source, Iterable)):
            raise DataError(
                f"The batches are read many times, which {type(source).__name__} does not allow. Pass a list, another "
                "re-iterable, or a function that starts them anew, as in fd.batches(lambda: read_batches(path))."
            )
        self._source = source

    def __iter__(self) -> Iterator[Any]:
        """Each batch in turn. The source is the user's code, so it runs under the user's JAX settings."""
        with users_settings():
            iterator = iter(self._source() if callable(self._source) else self._source)
        while True:
            with users_settings():
                batch = next(iterator, _END)
            if batch is _END:
                return
            yield batch

    def map(self, function: Callable[[Any], Result]) -> Iterator[Result]:
        """Apply a function to each batch. Its errors name the batch."""
        number = -1
        for number, batch in enumerate(self):
            try:
                yield function(batch)
            except (DataError, NumericalError) as error:
                raise type(error)(f"In batch {number}: {error}") from None
        if number < 0:
            raise DataError("There are no batches. Pass at least one, from a source that can be read many times.")


def batches(source: Batches) -> Stream:
    """Mark a re-iterable, or a function that returns an iterator, as the batches of one data set."""
    return Stream(source)
