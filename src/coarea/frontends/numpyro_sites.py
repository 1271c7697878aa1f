"""Read the sites of a NumPyro model: what each one declares, and what it observes."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro import handlers
from numpyro.distributions import (
    Delta,
    ExpandedDistribution,
    Independent,
    MaskedDistribution,
    Normal,
)
from numpyro.primitives import _PYRO_STACK, Messenger

from coarea.errors import ModelError
from coarea.model.labels import axes

type Site = dict[str, Any]


class Prepare(Messenger):
    """Refuses subsampling, supplies keys, and notes on each site what was observed there."""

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
        if site["type"] == "prng_key" and site["value"] is None:
            site["value"] = jax.random.key(0)  # The key that NumPyro's samplers give.
        if site["type"] == "deterministic":
            for seen in _conditions(site["name"]):
                site["residual"] = site["value"] - jnp.asarray(as_data(seen), float)
        if site["type"] == "sample" and site["is_observed"]:
            given = site["value"]
            site["axes"] = axes(self._labelled.get(id(given), given))
            # Some supports cannot compare NumPy data with bounds that are parameters.
            site["value"] = jnp.asarray(as_data(given))
            if (delta := point_mass(site)) and delta.v is not given:
                _observe_point_mass(site, delta)


class Substitute(handlers.substitute):
    """Sets each latent site to `value_at(site, pick)`, and each unobserved `Delta` to its point.

    `pick(array, ndim)` takes the current step of an array that a scan stacks, if it has more than
    the `ndim` axes of one step.
    """

    def __init__(self, fn: Callable[..., Any], value_at: Callable[[Site, Any], Array]) -> None:
        super().__init__(fn, substitute_fn=self._value)
        self._value_at = value_at

    def _value(self, site: Site) -> Array | None:
        def pick(array: Array, ndim: int) -> Array:
            if jnp.ndim(array) <= ndim:
                return array
            if jnp.ndim(array) > ndim + 1:
                raise ModelError(
                    f"The site {site['name']!r} is in a `scan` within a `scan` or a plate, which "
                    "NumPyro does not support. Write one scan, with the plate inside it."
                )
            return jnp.asarray(array)[site["infer"]["_scan_current_index"]]

        if site["type"] != "sample" or site["is_observed"]:
            return None
        if delta := point_mass(site):
            return jnp.broadcast_to(delta.v, shape_of(site))
        return self._value_at(site, pick)


def is_list_of_floats(argument: Any) -> bool:
    """Lists of integers stay lists: they may be sizes, for which `+` means joining."""
    if not isinstance(argument, list):
        return False
    leaves = jax.tree.leaves(argument)
    return all(isinstance(x, int | float) for x in leaves) and any(
        isinstance(x, float) for x in leaves
    )


def as_data(argument: Any) -> Any:
    is_labelled_array = hasattr(argument, "to_numpy") and hasattr(argument, "dtype")
    if is_labelled_array or is_list_of_floats(argument):
        argument = np.asarray(argument)
    if isinstance(argument, np.ndarray | Array) and argument.dtype == np.float32:
        return argument.astype(np.float64)
    return argument


def is_latent(site: Site) -> bool:
    return site["type"] == "sample" and not site["is_observed"] and not point_mass(site)


def shape_of(site: Site) -> tuple[int, ...]:
    return site["fn"].shape(site["kwargs"].get("sample_shape", ()))


def wraps(site: Site, kind: Any) -> bool:
    distribution = site["fn"]
    while hasattr(distribution, "base_dist") and not isinstance(distribution, kind):
        distribution = distribution.base_dist
    return isinstance(distribution, kind)


def point_mass(site: Site) -> Delta | None:
    *_, base = _layers(site)
    return base if isinstance(base, Delta) else None


def mask_of(site: Site) -> Any:
    """Which elements of the site's batch have a density."""
    mask, lost = True, site["fn"].event_dim
    for layer in _layers(site):
        if isinstance(layer, MaskedDistribution) and layer.event_dim == lost:
            mask = mask & layer._mask
    return mask


def normal(site: Site) -> tuple[Array, Array] | None:
    """The residual and the scale of a site whose term is a normal log density."""
    *_, base = _layers(site)
    if type(base) is not Normal or site["scale"] is not None or wraps(site, MaskedDistribution):
        return None
    shape = jnp.broadcast_shapes(site["fn"].shape(), jnp.shape(site["value"]))
    residual, scale = base.loc - site["value"], jnp.asarray(base.scale, float)
    return jnp.broadcast_to(residual, shape), jnp.broadcast_to(scale, shape)


def _layers(site: Site) -> Iterator[Any]:
    """Its distribution, and those within it that it only reshapes or masks."""
    yield (distribution := site["fn"])
    while isinstance(distribution, ExpandedDistribution | Independent | MaskedDistribution):
        yield (distribution := distribution.base_dist)


def _conditions(name: str) -> Iterator[Any]:
    """The values that `condition` handlers hold for a deterministic site, and would ignore."""
    for handler in _PYRO_STACK:
        if isinstance(handler, handlers.condition) and name in (handler.data or {}):
            yield handler.data[name]
        elif isinstance(handler, handlers.scope):
            name = name.removeprefix(handler.prefix + handler.divider)


def _observe_point_mass(site: Site, delta: Delta) -> None:
    mask = mask_of(site)
    if mask is False:
        return
    if mask is not True:
        raise ModelError(
            f"The site {site['name']!r} observes a `Delta` under a mask. Make its point a "
            f"deterministic site, and write `.constrain(lambda p: p[{site['name']!r}][mask], "
            "values)` on the model."
        )
    site["residual"] = jnp.asarray(delta.v - site["value"], float)
