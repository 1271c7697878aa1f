"""Every message names the quantity, the cause and the remedy."""


class CoareaError(Exception):
    """The base of every error that coarea raises."""


class ModelError(CoareaError, ValueError):
    """The model, or an argument that goes with it, cannot be used as written."""


class InfeasibleError(CoareaError):
    """No point was found that satisfies the rigid constraints."""


class ImproperError(CoareaError):
    """The constrained density has infinite mass, so there is no distribution to sample."""


class SamplingWarning(UserWarning):
    """The draws may not represent the distribution."""
