"""Models written in NumPyro."""

import warnings
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from threading import RLock
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax import Array
from jax.scipy.stats import norm
from numpyro import handlers
from numpyro.distributions import ImproperUniform, MaskedDistribution, Unit, constraints
from numpyro.distributions.transforms import Transform
from numpyro.infer.util import compute_log_probs

from coarea.errors import ModelError, SamplingWarning
from coarea.frontends.angles import model_of
from coarea.frontends.numpyro_sites import (
    Prepare,
    Site,
    Substitute,
    as_data,
    is_latent,
    is_list_of_floats,
    mask_of,
    normal,
    point_mass,
    shape_of,
    wraps,
)
from coarea.frontends.observations import constrained, residual_name
from coarea.frontends.supports import bijector, declare, trace_model
from coarea.model.labels import Axis, align_together, data_axes
from coarea.model.program import Evaluation, Layout, Parameter, Program, Values
from coarea.model.traced import trace
from coarea.public import Model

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
    given, structure = jax.tree.flatten((args, OrderedDict(kwargs)), is_leaf=is_list_of_floats)
    given = align_together(given)
    data = list(map(as_data, given))
    args, kwargs = jax.tree.unflatten(structure, data)
    labelled = dict(zip(map(id, data), given, strict=True))
    source = _Source(Prepare(partial(fn, *args, **kwargs), labelled))
    with _HANDLERS:
        trace(lambda _: source.discover([axis for x in given for axis in data_axes(x)]), None, what)
        layout = Layout(source.parameters)
        if not layout.size:
            raise ModelError(f"There is nothing to sample: {what} has no unobserved sample site.")
        traced = trace_model(source.run, layout, what)
    if names := [repr(p.name) for p in layout if p.bounded and p.name in source.weighted]:
        warnings.warn(
            f"`handlers.scale` or `handlers.mask` applies to {', '.join(names)}, whose support is "
            "bounded. coarea scales or masks the density as written. NumPyro's samplers do so to "
            "the Jacobian of their bijector too, so their draws will differ. To have both agree, "
            "use the distribution's own `mask`, and a `factor` in place of a scale.",
            SamplingWarning,
            stacklevel=2,
        )
    likelihood = frozenset(
        name
        for name in traced.types.subjects
        if not traced.select(lambda run, name=name: run.subjects[name]).reads()  # type: ignore[misc]
    )
    program = Program(
        layout,
        (*source.derived, *map(residual_name, source.equations)),
        traced,
        source.unconstrain,
        likelihood,
        source.dims,
        frozenset(source.proper),
        source.coords,
    )
    return constrained(model_of(program), source.equations)


class _Source:
    """A NumPyro model, and what one run of it has shown of its sites."""

    def __init__(self, model: Callable[[], Any]) -> None:
        self._model = model
        self._angles: set[str] = set()
        self.parameters: list[Parameter] = []
        self.derived: list[str] = []
        self.proper: list[str] = []
        self.equations: list[str] = []
        """The sites that observe a deterministic quantity."""
        self.weighted: set[str] = set()
        """The latent sites that a handler scales or masks."""
        self.dims: dict[str, tuple[str, ...]] = {}
        self.coords: dict[str, np.ndarray] = {}

    def discover(self, given: list[Axis]) -> None:
        sites = handlers.trace(Substitute(self._model, self._placeholder)).get_trace()
        for name, site in sites.items():
            if is_latent(site):
                if _is_unwrapped_angle(site, sites):
                    self._angles.add(name)
                self.parameters.append(self._declare(site))
                if site["scale"] is None and not wraps(site, ImproperUniform | MaskedDistribution):
                    self.proper.append(name)
                if _is_imputed(site, sites):
                    self.weighted.discard(name)
                if not _is_one(site["scale"]):
                    self.weighted.add(name)
            elif site["type"] == "deterministic" or not site.get("is_observed", True):
                self.derived.append(name)
            if "residual" in site:
                self.equations.append(name)
            if site["type"] in ("sample", "deterministic"):
                self.dims[name] = _dims(site)
        self.coords = _coords(sites, self.dims, given)

    def run(self, free: Values) -> Evaluation:
        def constrain(site: Site, pick: Any) -> Array:
            transform = self._bijector(site)
            return transform(pick(free[site["name"]], len(transform.inverse_shape(shape_of(site)))))

        terms, sites = compute_log_probs(
            Substitute(self._model, constrain), (), {}, {}, sum_log_prob=False
        )
        values = {name: jnp.asarray(sites[name]["value"]) for name in [*free, *self.derived]}
        values |= {residual_name(name): sites[name]["residual"] for name in self.equations}
        log_jacobians = {}
        for name, x in free.items():
            site, transform = sites[name], self._bijector(sites[name])
            log_jacobians[name] = transform.log_abs_det_jacobian(x, site["value"])
            if (
                "_scan_current_index" in site["infer"]
                and site["fn"].support is not constraints.real
            ):
                # A scan returns its values without the marks of their distances from the bounds.
                scale = 1.0 if site["scale"] is None else site["scale"]
                terms[name] = scale * site["fn"].log_prob(transform(x))
            if _is_imputed(site, sites):
                terms[name], log_jacobians[name] = _fill(site, x, terms[name], log_jacobians[name])
        stated = {name: sites[name] for name in terms if name not in values}
        for name in terms.keys() & self.equations:
            terms[name] = jnp.asarray(point_mass(stated.pop(name)).log_density, float)  # type: ignore[union-attr]
        subjects = {name: site["value"] for name, site in stated.items() if not wraps(site, Unit)}
        normals = {name: pair for name, site in stated.items() if (pair := normal(site))}
        return Evaluation(values, terms, subjects, log_jacobians, normals)

    def unconstrain(self, values: Values) -> Values:
        def given(site: Site, pick: Any) -> Array:
            return pick(values[site["name"]], len(shape_of(site)))

        with _HANDLERS:
            sites = handlers.trace(Substitute(self._model, given)).get_trace()
        return {name: self._bijector(sites[name]).inv(value) for name, value in values.items()}

    def _placeholder(self, site: Site, _: Any) -> Array:
        if not _is_one(numpyro.get_mask()):
            self.weighted.add(site["name"])
        return jnp.ones(shape_of(site))

    def _support(self, site: Site) -> constraints.Constraint:
        return constraints.circular if site["name"] in self._angles else site["fn"].support

    def _bijector(self, site: Site) -> Transform:
        return bijector(site["name"], self._support(site))

    def _declare(self, site: Site) -> Parameter:
        support = self._support(site)
        parameter = declare(site["name"], support, jnp.shape(site["value"]))
        # Within a scan, the bounds of one element may depend on the elements before it.
        if "_scan_current_index" in site["infer"] and support is not constraints.real:
            return parameter._replace(elementwise=False)
        return parameter


def _is_one(weight: Any) -> bool:
    """Whether a scale or a mask is known to change nothing."""
    is_known = not isinstance(weight, jax.core.Tracer)
    return weight is None or (is_known and bool(np.all(np.equal(weight, 1))))


def _is_unwrapped_angle(site: Site, sites: dict[str, Site]) -> bool:
    """`CircularReparam` lets an angle wind round for ever, which leaves it no proper density."""
    angle, _, suffix = site["name"].rpartition("_")
    has_parts = suffix == "unwrapped" and {angle, f"{angle}_factor"} <= sites.keys()
    return has_parts and wraps(site, ImproperUniform)


def _is_imputed(site: Site, sites: dict[str, Site]) -> bool:
    """Whether it is the latent half of a site with an `obs_mask`."""
    whole, _, suffix = site["name"].rpartition("_")
    return suffix == "unobserved" and {whole, f"{whole}_observed"} <= sites.keys()


def _fill(site: Site, free: Array, term: Array, log_jacobian: Array) -> tuple[Array, Array]:
    """Make standard normal the coordinates that stand where data are, which nothing reads.

    NumPyro leaves them flat, and lets them wander.
    """
    is_missing = jnp.broadcast_to(mask_of(site), term.shape)
    filler = norm.logpdf(free).reshape(*term.shape, -1).sum(axis=-1)
    log_jacobian = jnp.reshape(log_jacobian, (*term.shape, -1)).sum(axis=-1)
    return jnp.where(is_missing, term, filler), jnp.where(is_missing, log_jacobian, 0.0)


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
