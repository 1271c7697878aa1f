"""Every message names the quantity, the cause and the remedy."""

from collections.abc import Iterable


class CoareaError(Exception):
    """The base of every error that coarea raises.

    Where planning finds a fault, `quantities` holds the names of the constraints or parameters.
    """

    def __init__(self, message: str = "", quantities: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.quantities = tuple(dict.fromkeys(quantities))


class ModelError(CoareaError, ValueError):
    """The model, or an argument that goes with it, cannot be used as written."""


class InfeasibleError(CoareaError):
    """The rigid constraints cannot be met. The message gives the evidence."""


class SearchError(ModelError):
    """The search for a starting point failed, which says nothing of whether there is one."""


class ImproperError(CoareaError):
    """The constrained density has infinite mass along a path that the message names."""


class SamplingWarning(UserWarning):
    """The draws may not represent the distribution."""
