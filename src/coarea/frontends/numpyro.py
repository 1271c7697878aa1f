"""Models written in NumPyro."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from threading import RLock
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro import handlers
from numpyro.distributions import (
    ExpandedDistribution,
    ImproperUniform,
    Independent,
    MaskedDistribution,
    Normal,
    Unit,
    constraints,
)
from numpyro.distributions.transforms import Transform
from numpyro.infer.util import compute_log_probs
from numpyro.primitives import Messenger

from coarea.errors import ModelError
from coarea.frontends.angles import length_terms, model_of
from coarea.frontends.supports import bijector, declare
from coarea.model.indices import check_indices
from coarea.model.labels import Axis, align_together, axes, data_axes
from coarea.model.program import Evaluation, Layout, Parameter, Program, Values
from coarea.model.traced import trace
from coarea.public import Model

Site = dict[str, Any]
# NumPyro has one stack of handlers for all threads.
_HANDLERS = RLock()


def from_numpyro(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Model:
    """Build a model from a NumPyro function and its arguments.

    Latent sites are the parameters, deterministic sites the derived quantities, and sites
    observed on data the likelihood. Plates become dimensions of the trace. pandas and xarray
    arguments are aligned by their labels, which go to the trace.
    """
    what = f"the NumPyro model {getattr(fn, '__name__', fn)!r}"
    if not callable(fn):
        raise ModelError(f"`from_numpyro` takes a model function, not {fn!r}.")
    given, structure = jax.tree.flatten((args, OrderedDict(kwargs)), is_leaf=_is_list_of_floats)
    given = align_together(given)
    data = list(map(_as_data, given))
    args, kwargs = jax.tree.unflatten(structure, data)
    model = _CheckSites(partial(fn, *args, **kwargs), dict(zip(map(id, data), given, strict=True)))

    parameters: list[Parameter] = []
    derived: list[str] = []
    proper: list[str] = []
    dims: dict[str, tuple[str, ...]] = {}
    coords: dict[str, np.ndarray] = {}

    def discover(_: None) -> None:
        sites = handlers.trace(handlers.substitute(model, substitute_fn=_placeholder)).get_trace()
        for name, site in sites.items():
            if _is_latent(site):
                parameters.append(_declare(site))
                if site["scale"] is None and not _wraps(site, ImproperUniform | MaskedDistribution):
                    proper.append(name)
            elif site["type"] == "deterministic":
                derived.append(name)
            if site["type"] in ("sample", "deterministic"):
                dims[name] = _dims(site)
        coords.update(_coords(sites, dims, [axis for x in given for axis in data_axes(x)]))

    def run(free: Values) -> Evaluation:
        substituted = handlers.substitute(model, substitute_fn=partial(_constrain, free))
        terms, sites = compute_log_probs(substituted, (), {}, {}, sum_log_prob=False)
        return Evaluation(
            values={name: jnp.asarray(sites[name]["value"]) for name in [*free, *derived]},
            log_jacobians={
                name: _bijector(sites[name]).log_abs_det_jacobian(x, sites[name]["value"])
                for name, x in free.items()
            },
            terms=terms | length_terms(layout, free),
            subjects={
                name: sites[name]["value"]
                for name in terms
                if name not in free and not _wraps(sites[name], Unit)
            },
            normals={
                name: pair for name in terms if name not in free and (pair := _normal(sites[name]))
            },
        )

    def unconstrain(values: Values) -> Values:
        with _HANDLERS:
            sites = handlers.trace(handlers.substitute(model, values)).get_trace()
        return {name: _bijector(sites[name]).inv(value) for name, value in values.items()}

    with _HANDLERS:
        trace(discover, None, what)
    layout = Layout(parameters)
    if not layout.size:
        raise ModelError(f"There is nothing to sample: {what} has no unobserved sample site.")
    with _HANDLERS:
        traced = trace(run, layout.types, what)
    check_indices(traced, what)
    likelihood = frozenset(
        name
        for name in traced.types.subjects
        if not traced.select(lambda run, name=name: run.subjects[name]).reads()  # type: ignore[misc]
    )
    return model_of(
        Program(
            layout, tuple(derived), traced, unconstrain, likelihood, dims, frozenset(proper), coords
        )
    )


class _CheckSites(Messenger):
    def __init__(self, fn: Callable[..., Any], labelled: dict[int, Any]) -> None:
        """`labelled` holds each argument as it was given, by the `id` of what `fn` receives."""
        super().__init__(fn)
        self._labelled = labelled

    def process_message(self, site: Site) -> None:
        if site["type"] == "plate" and site["args"][1] not in (None, site["args"][0]):
            raise ModelError(
                f"The plate {site['name']!r} subsamples, but exact sampling needs all the data: "
                "remove `subsample_size`."
            )
        if site["type"] == "sample" and site["is_observed"]:
            site["axes"] = axes(self._labelled.get(id(site["value"]), site["value"]))
            # Some supports cannot compare NumPy data with bounds that are parameters.
            site["value"] = jnp.asarray(_as_data(site["value"]))


def _is_list_of_floats(argument: Any) -> bool:
    """Lists of integers stay lists: they may be sizes, for which `+` means joining."""
    if not isinstance(argument, list):
        return False
    leaves = jax.tree.leaves(argument)
    return all(isinstance(x, int | float) for x in leaves) and any(
        isinstance(x, float) for x in leaves
    )


def _as_data(argument: Any) -> Any:
    is_labelled_array = hasattr(argument, "to_numpy") and hasattr(argument, "dtype")
    if is_labelled_array or _is_list_of_floats(argument):
        argument = np.asarray(argument)
    if isinstance(argument, np.ndarray | Array) and argument.dtype == np.float32:
        return argument.astype(np.float64)
    return argument


def _is_latent(site: Site) -> bool:
    return site["type"] == "sample" and not site["is_observed"]


def _wraps(site: Site, kind: Any) -> bool:
    distribution = site["fn"]
    while hasattr(distribution, "base_dist") and not isinstance(distribution, kind):
        distribution = distribution.base_dist
    return isinstance(distribution, kind)


def _normal(site: Site) -> tuple[Array, Array] | None:
    """The gap and the scale of a site whose term is a normal log density."""
    distribution = site["fn"]
    while isinstance(distribution, ExpandedDistribution | Independent):
        distribution = distribution.base_dist
    if type(distribution) is not Normal or site["scale"] is not None:
        return None
    shape = jnp.broadcast_shapes(site["fn"].shape(), jnp.shape(site["value"]))
    gap, scale = distribution.loc - site["value"], jnp.asarray(distribution.scale, float)
    return jnp.broadcast_to(gap, shape), jnp.broadcast_to(scale, shape)


def _shape(site: Site) -> tuple[int, ...]:
    return site["fn"].shape(site["kwargs"].get("sample_shape", ()))


def _placeholder(site: Site) -> Array | None:
    if not _is_latent(site):
        return None
    name, support = site["name"], site["fn"].support
    return bijector(name, support)(jnp.zeros(declare(name, support, _shape(site)).free_shape))


def _declare(site: Site) -> Parameter:
    support = site["fn"].support
    parameter = declare(site["name"], support, jnp.shape(site["value"]))
    # Within a scan, the bounds of one element may depend on the elements before it.
    if "_scan_current_index" in site["infer"] and support is not constraints.real:
        return parameter._replace(elementwise=False)
    return parameter


def _constrain(free: Values, site: Site) -> Array | None:
    name = site["name"]
    if site["type"] != "sample" or name not in free:
        return None
    transform, coordinates = _bijector(site), free[name]
    if coordinates.ndim > len(transform.inverse_shape(_shape(site))):
        coordinates = coordinates[site["infer"]["_scan_current_index"]]
    return transform(coordinates)


def _bijector(site: Site) -> Transform:
    return bijector(site["name"], site["fn"].support)


def _dims(site: Site) -> tuple[str, ...]:
    name, shape = site["name"], jnp.shape(site["value"])
    dims = [f"{name}_dim_{axis}" for axis in range(len(shape))]
    batch_ndim = len(shape) - (len(site["fn"].event_shape) if site["type"] == "sample" else 0)
    for plate in site.get("cond_indep_stack", ()):
        axis = batch_ndim + plate.dim
        if axis >= 0 and shape[axis] == plate.size and plate.name not in ("chain", "draw"):
            dims[axis] = plate.name
    return tuple(dims)


def _coords(
    sites: dict[str, Site], dims: dict[str, tuple[str, ...]], given: list[Axis]
) -> dict[str, np.ndarray]:
    """A dimension has the labels of the data observed along it.

    Other plates have those of the axis with their name, or of the only one with their length.
    """
    sizes = {name: site["args"][0] for name, site in sites.items() if site["type"] == "plate"}
    given, labels = [axis for axis in given if axis.labels is not None], dict[str, Any]()
    for plate, size in sizes.items():
        fitting: list[Any] = [axis for axis in given if axis.length == size]
        is_alone = list(sizes.values()).count(size) == 1 and all(
            axis.labels.equals(fitting[0].labels) for axis in fitting
        )
        for axis in [x for x in fitting if x.name == plate][:1] or fitting[:is_alone]:
            labels[plate] = axis.labels
    observed: dict[str, Any] = {}
    for name, site in sites.items():
        for dim, axis in zip(dims.get(name, ()), site.get("axes", ()), strict=False):
            if axis.labels is not None and not observed.setdefault(dim, axis.labels).equals(
                axis.labels
            ):
                raise ModelError(
                    f"The data of {name!r} have other labels along {dim!r} than earlier data. "
                    "Give them the same, and pass both as arguments of the model."
                )
    return {dim: np.array(x) for dim, x in (labels | observed).items()}
