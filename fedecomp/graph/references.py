"""References to the value that a variable has in a related element of its plate.

A factor usually reads its parents in its own element. Inside `then=` it can also read a related element, through a
reference: an input of the traced program whose name joins the relation and the variable. The one relation is "last",
the element before, so "last.z" is z one step back.

Saved files and column names hold this spelling. Only this file builds or parses it.
"""

_LAST = "last."


def lagged(name: str) -> str:
    """The reference to a variable one step back: "z" gives "last.z"."""
    return _LAST + name


def is_lagged(name: str) -> bool:
    """Whether a name refers to a variable one step back."""
    return name.startswith(_LAST)


def current(name: str) -> str:
    """The variable behind a name: "last.z" and "z" both give "z"."""
    return name.removeprefix(_LAST)


def with_references(name: str) -> tuple[str, ...]:
    """Every name by which a program can read a variable: its own, and its references."""
    return name, lagged(name)
