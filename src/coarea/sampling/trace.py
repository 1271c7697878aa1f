"""Lay the draws out as ArviZ does."""

from typing import TYPE_CHECKING, Any

import numpy as np

from coarea.mcmc.chain import STATS
from coarea.mcmc.rattle import Outcome
from coarea.model.model import Model
from coarea.sampling.draws import Draws

if TYPE_CHECKING:
    from xarray import DataTree

_INTEGER_STATS = ("n_steps", "tree_depth", "step_halvings")


def build_trace(model: Model, draws: Draws, attrs: dict[str, Any]) -> "DataTree":
    stats = dict(zip(STATS, np.moveaxis(draws.stats, -1, 0), strict=True))
    outcome = stats.pop("outcome")
    stats |= {name: stats[name].astype(int) for name in _INTEGER_STATS}
    stats |= {
        "reached_max_treedepth": stats["reached_max_treedepth"].astype(bool),
        "diverging": outcome == Outcome.DIVERGED,
        "projection_failed": outcome == Outcome.PROJECTION_FAILED,
        "reverse_check_failed": outcome == Outcome.IRREVERSIBLE,
        "constraint_residual": draws.residuals,
    }
    return assemble(model, draws.values, stats, attrs)


def assemble(
    model: Model, values: dict[str, np.ndarray], stats: dict[str, np.ndarray], attrs: dict[str, Any]
) -> "DataTree":
    import arviz_base
    import xarray

    program = model.program
    attrs = {
        "inference_library": "coarea",
        "constraints": model.summary,
        "kinds": model.kinds,
        **attrs,
    }

    def dataset(arrays: dict[str, np.ndarray], dims: Any, leading: list[str]) -> xarray.Dataset:
        return arviz_base.dict_to_dataset(
            {trace_name(name): array for name, array in arrays.items()},
            dims={trace_name(x): list(map(trace_name, dims[x])) for x in arrays if x in dims},
            sample_dims=leading,
            attrs=attrs,
            check_conventions=False,
        )

    groups = {"posterior": dataset(values, program.dims, ["chain", "draw"])}
    if stats:
        groups["sample_stats"] = dataset(stats, {}, ["chain", "draw"])
    if model.has_likelihood and program.observed:
        groups["observed_data"] = dataset(program.observed, program.dims, [])
    return xarray.DataTree.from_dict({"/": xarray.Dataset(attrs=attrs), **groups})


def trace_name(name: str) -> str:
    """A tree keeps "/" for its groups, and "chain" and "draw" for its dimensions."""
    return f"{name}_" if name in ("chain", "draw") else name.replace("/", "::")
