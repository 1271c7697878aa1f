"""Bayesian inference under equality constraints, with the right measure."""

import jax

# Projections converge to 1e-9 of a standard deviation, which float32 cannot represent.
jax.config.update("jax_enable_x64", True)

from coarea.errors import (  # noqa: E402
    CoareaError,
    ImproperError,
    InfeasibleError,
    ModelError,
    SamplingWarning,
)
from coarea.frontends.log_density import from_log_density  # noqa: E402
from coarea.frontends.numpyro import from_numpyro  # noqa: E402
from coarea.model.model import Model  # noqa: E402
from coarea.sampling.sample import sample  # noqa: E402

__all__ = [
    "CoareaError",
    "ImproperError",
    "InfeasibleError",
    "Model",
    "ModelError",
    "SamplingWarning",
    "from_log_density",
    "from_numpyro",
    "sample",
]
