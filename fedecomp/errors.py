"""The errors that fedecomp raises."""


class DeclarationError(ValueError):
    """A mistake in a model, in its Q, or in a request that names its variables."""


class DataError(ValueError):
    """Data that the model cannot read."""


class LimitError(ValueError):
    """A table, graph or result that would be too large."""


class NumericalError(FloatingPointError):
    """A free energy or parameter that is not finite."""


class FormatError(ValueError):
    """A file that is not a whole saved fit, or not one of this model."""
