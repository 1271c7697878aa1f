"""Lay the draws out as ArviZ does."""

from collections.abc import Mapping
from importlib.metadata import PackageNotFoundError, version
from typing import TYPE_CHECKING, Any

import numpy as np

from coarea.mcmc.chain import STATS
from coarea.mcmc.rattle import Outcome
from coarea.model.problem import Problem
from coarea.model.program import Arrays, Program
from coarea.sampling.draws import Draws

if TYPE_CHECKING:
    from xarray import DataTree

_INTEGER_STATS = ("n_steps", "tree_depth", "step_halvings")

try:
    VERSION = version("coarea")
except PackageNotFoundError:  # It runs from a source tree.
    VERSION = "unknown"


def build_trace(model: Problem, draws: Draws) -> "DataTree":
    """Of the draws that all chains have reached."""
    length = draws.done.min() // draws.thin
    stats = dict(zip(STATS, np.moveaxis(draws.stats[:, :length], -1, 0), strict=True))
    outcome = stats.pop("outcome")
    stats |= {name: stats[name].astype(int) for name in _INTEGER_STATS}
    stats |= {
        "reached_max_treedepth": stats["reached_max_treedepth"].astype(bool),
        "diverging": outcome == Outcome.DIVERGED,
        "projection_failed": outcome == Outcome.PROJECTION_FAILED,
        "reverse_check_failed": outcome == Outcome.IRREVERSIBLE,
        "constraint_residual": draws.residuals[:, :length],
    }
    if draws.components is not None:
        stats["component"] = draws.components
    values = draws.values | draws.generated
    shown = {x: values[x][:, :length] for x in values if x in (draws.var_names or values)}
    terms = {name: x[:, :length] for name, x in draws.log_likelihood.items()}
    return assemble(model, shown, draws.attrs, sample_stats=stats, log_likelihood=terms)


def assemble(model: Problem, values: Arrays, attrs: dict[str, Any], **more: Arrays) -> "DataTree":
    """`more` holds further groups with a chain and a draw."""
    import arviz_base
    import xarray

    program = model.program
    attrs = {
        "inference_library": "coarea",
        "inference_library_version": VERSION,
        "constraints": model.summary,
        "kinds": model.kinds,
        **attrs,
    }
    coords: Any = trace_coords(program)

    def dataset(group: str, arrays: Mapping[str, np.ndarray]) -> xarray.Dataset:
        leading = [] if group.endswith("_data") else ["chain", "draw"]
        shapes = {name: array.shape[len(leading) :] for name, array in arrays.items()}
        dims = {} if group == "sample_stats" else _fitting_dims(program, shapes)
        return arviz_base.dict_to_dataset(
            {trace_name(name): array for name, array in arrays.items()},
            dims={trace_name(name): list(map(trace_name, x)) for name, x in dims.items()},
            coords=coords,
            sample_dims=leading,
            attrs=attrs,
            check_conventions=False,
        )

    observed = program.observed if model.has_likelihood else {}
    groups = {"posterior": values, **more, "observed_data": observed, "constant_data": program.data}
    datasets = {x: dataset(x, groups[x]) for x in groups if groups[x] or x == "posterior"}
    return xarray.DataTree.from_dict({"/": xarray.Dataset(attrs=attrs), **datasets})


def _fitting_dims(program: Program, shapes: dict[str, tuple[int, ...]]) -> dict[str, list[str]]:
    """A term may have more or fewer axes than its data, and no such misfit may cost the draws."""
    lengths, fitting = {dim: len(labels) for dim, labels in program.coords.items()}, {}
    for name, shape in shapes.items():
        dims = fitting[name] = [f"{name}_dim_{axis}" for axis in range(len(shape))]
        if len(shape) <= len(named := program.dims.get(name, ())):
            for axis, (dim, length) in enumerate(zip(named, shape, strict=False)):
                if dim not in (*dims, *shapes) and lengths.setdefault(dim, length) == length:
                    dims[axis] = dim
    return fitting


def trace_name(name: str) -> str:
    """A tree keeps "/" for its groups, and "chain" and "draw" for its dimensions."""
    return f"{name}_" if name in ("chain", "draw") else name.replace("/", "::")


def trace_coords(program: Program) -> Arrays:
    return {trace_name(dim): _storable(labels) for dim, labels in program.coords.items()}


def _storable(labels: np.ndarray) -> np.ndarray:
    """netCDF holds numbers, times and text, and no other objects."""
    labels = np.asarray(labels)
    return np.array([str(label) for label in labels]) if labels.dtype == object else labels
