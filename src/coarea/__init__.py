"""Bayesian inference under equality constraints, with the right measure."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import jax

from coarea.errors import (
    CoareaError,
    ImproperError,
    InfeasibleError,
    ModelError,
    SamplingWarning,
    SearchError,
)

if TYPE_CHECKING:
    from coarea import plots as plots
    from coarea.analysis.adjustments import log_gram, log_jacobian
    from coarea.analysis.check import check
    from coarea.analysis.compare import compare
    from coarea.analysis.conflict import conflict
    from coarea.analysis.free_energy import free_energy
    from coarea.analysis.optimize import optimize
    from coarea.analysis.reweight import reweight
    from coarea.frontends.log_density import from_log_density
    from coarea.frontends.numpyro import from_numpyro
    from coarea.frontends.pymc import from_pymc
    from coarea.frontends.stan import from_stan
    from coarea.inference import prepare, sample
    from coarea.planning.plan import Plan
    from coarea.public import Model

# Projections converge to 1e-9 of a standard deviation, which float32 cannot represent.
jax.config.update("jax_enable_x64", True)

__all__ = [
    "CoareaError",
    "ImproperError",
    "InfeasibleError",
    "Model",
    "ModelError",
    "Plan",
    "SamplingWarning",
    "SearchError",
    "check",
    "compare",
    "conflict",
    "free_energy",
    "from_log_density",
    "from_numpyro",
    "from_pymc",
    "from_stan",
    "log_gram",
    "log_jacobian",
    "optimize",
    "prepare",
    "reweight",
    "sample",
]

# Each name loads its module, and the libraries behind it, on first use.
_HOMES = {
    "Model": "public",
    "Plan": "planning.plan",
    "check": "analysis.check",
    "compare": "analysis.compare",
    "conflict": "analysis.conflict",
    "free_energy": "analysis.free_energy",
    "from_log_density": "frontends.log_density",
    "from_numpyro": "frontends.numpyro",
    "from_pymc": "frontends.pymc",
    "from_stan": "frontends.stan",
    "log_gram": "analysis.adjustments",
    "log_jacobian": "analysis.adjustments",
    "optimize": "analysis.optimize",
    "prepare": "inference",
    "reweight": "analysis.reweight",
    "sample": "inference",
}


def __getattr__(name: str) -> Any:
    if name == "plots":
        return import_module("coarea.plots")
    if name not in _HOMES:
        raise AttributeError(f"module 'coarea' has no attribute {name!r}")
    return getattr(import_module(f"coarea.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
