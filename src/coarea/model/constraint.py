"""One equation, rigid or soft, checked as it is stated."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from coarea.errors import ModelError
from coarea.model.indices import check_indices
from coarea.model.labels import aligned
from coarea.model.program import Program, Values, element_label
from coarea.model.quantity import (
    Quantity,
    check_broadcast,
    evaluate_quantity,
    finite_array,
    unknown_name,
)
from coarea.model.traced import Traced, trace

if TYPE_CHECKING:
    from numpyro.distributions import Distribution

Measure = Literal["conditional", "surface"]


@jax.tree_util.register_static
@dataclass(frozen=True)
class Aside:
    """Rides along with a pytree, and makes no difference to what is compiled."""

    value: Any = field(default=None, compare=False)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Constraint:
    """quantity = value + scale × noise, flattened to rows that are all rigid or all soft."""

    quantity: Traced
    value: np.ndarray
    scale: np.ndarray | Traced | None
    """None if rigid."""
    noise: Traced | None
    """The noise's log density; None for a standard normal."""
    elements: np.ndarray
    """The flat index in the quantity of each row."""
    name: str = field(metadata={"static": True})
    shape: tuple[int, ...] = field(metadata={"static": True})
    measure: Measure = field(metadata={"static": True})
    keep: tuple[str, ...] = field(metadata={"static": True})
    period: float = field(default=0.0, metadata={"static": True})
    """Of a quantity that is an angle."""
    has_heavy_tails: bool = field(default=False, metadata={"static": True})
    """Whether the density of its noise, if it has any, falls only like a power."""
    limits: Aside = field(default_factory=Aside)
    """In words, if it ties the quantity of a bound to a slack."""
    noise_law: Aside = field(default_factory=Aside)
    """The distribution behind `noise`, to draw from."""

    @property
    def size(self) -> int:
        return len(self.value)

    @property
    def is_soft(self) -> bool:
        return self.scale is not None

    @property
    def has_free_scale(self) -> bool:
        return isinstance(self.scale, Traced)

    @property
    def kind(self) -> str:
        """All that decides the distribution, apart from the equation itself."""
        if self.limits.value:
            return str(self.limits.value)
        kind = "soft" if self.is_soft else "rigid"
        if isinstance(self.scale, np.ndarray):
            ends = dict.fromkeys(f"{x:.6g}" for x in (self.scale.min(), self.scale.max()))
            kind += f" at scale {' to '.join(ends)}"
        return f"{kind}, {self.measure}" + "".join(f", keeping {name}" for name in self.keep)

    def part(self, rows: np.ndarray, **changes: Any) -> "Constraint":
        """Only these rows."""
        return replace(self, value=self.value[rows], elements=self.elements[rows], **changes)

    def label(self, row: int | np.integer) -> str:
        return element_label(self.name, self.shape, self.elements[row])

    def residual(self, values: Values) -> Array:
        residual = self._rows(self.quantity(values)) - self.value
        return (
            residual - self.period * jnp.round(residual / self.period) if self.period else residual
        )

    def scale_at(self, values: Values) -> Array:
        if isinstance(self.scale, Traced):
            return self._rows(self.scale(values))
        return jnp.zeros(self.size) if self.scale is None else jnp.asarray(self.scale)

    def log_noise(self, noise: Any) -> Array:
        if self.noise is None:
            return log_standard_normal(noise)
        if self.size == np.prod(self.shape):
            return self.noise(noise.reshape(self.shape)).sum()
        padded = jnp.zeros(self.shape).ravel().at[self.elements].set(noise)
        return self._rows(self.noise(padded.reshape(self.shape))).sum()

    def rigid_where(self, is_rigid: np.ndarray) -> tuple["Constraint", ...]:
        """Its rigid part and its soft part, if it has them. The scale is an array."""
        if np.ptp(1 * is_rigid) and getattr(self.noise_law.value, "event_shape", ()):
            raise ModelError(
                f"{self.name!r} has multivariate noise and a scale with zeros: "
                "state the rigid elements as a constraint of their own."
            )
        soft = self.part(~is_rigid, scale=np.asarray(self.scale)[~is_rigid])
        return tuple(x for x in (self.part(is_rigid, scale=None, noise=None), soft) if x.size)

    def _rows(self, array: Array) -> Array:
        flat = jnp.broadcast_to(array, self.shape).ravel().astype(float)
        return flat if len(flat) == self.size else flat[self.elements]


def state_constraint(
    program: Program,
    quantity: Quantity,
    value: Any,
    scale: Any,
    noise: "Distribution | None",
    measure: Measure,
    keep: tuple[str, ...],
    name: str,
) -> tuple[Constraint, ...]:
    """Check a user's constraint. A scale with some zeros gives a rigid part and a soft part."""
    check_measure(measure, repr(name))
    for kept in keep:
        if kept not in program.parameters:
            raise unknown_name(kept, program.parameters)
    traced = trace_quantity(program, quantity, f"the quantity {name!r}")
    shape = traced.types.shape
    if not traced.types.size:
        raise ModelError(f"The quantity {name!r} is empty: its shape is {shape}.")
    if not program.parameters_behind(traced.reads()):
        raise ModelError(
            f"The quantity {name!r} depends on no parameter, so there is nothing to constrain. "
            f"Compute it from some of: {', '.join(program.parameters)}."
        )

    def rows(numbers: Any, what: str) -> np.ndarray:
        array = finite_array(aligned(numbers, program, quantity, shape, what), what)
        check_broadcast(array.shape, shape, what)
        return np.broadcast_to(array, shape).flatten()

    value = rows(value, f"The value of {name!r}")
    whole = Constraint(traced, value, None, None, np.arange(len(value)), name, shape, measure, keep)
    whole = replace(whole, noise_law=Aside(noise))
    log_noise = None if noise is None else _trace_noise(noise, shape, name)
    if log_noise is not None:
        # A thousand scales out, Student's t with 15 degrees of freedom has lost 90 nats.
        is_heavy = np.max([log_noise(np.full(shape, x)).mean() for x in (-1e3, 1e3)]) > -90
        whole = replace(whole, has_heavy_tails=bool(is_heavy))

    if hasattr(scale, "log_prob"):
        raise ModelError(
            f"The scale of {name!r} is a distribution. Declare it as a parameter of the model, "
            "and give its name."
        )
    if isinstance(scale, str) or callable(scale):
        scale = trace_quantity(program, scale, f"the scale of {name!r}")
        check_broadcast(scale.types.shape, shape, f"The scale of {name!r}")
        return (replace(whole, scale=scale, noise=log_noise),)
    if scale is None and noise is not None:
        raise ModelError(f"{name!r} has `noise` but no `scale`: give a scale to make it soft.")
    scale = rows(0.0 if scale is None else scale, f"The scale of {name!r}")
    if (scale < 0).any():
        raise ModelError(
            f"The scale of {name!r} is negative ({scale.min():g}). "
            "Give a positive scale for a soft constraint, or 0 for a rigid one."
        )
    return replace(whole, scale=scale, noise=log_noise).rigid_where(scale == 0)


def log_standard_normal(noise: Any) -> Any:
    """Summed over the last axis, of a NumPy or a JAX array."""
    return -0.5 * (noise**2 + np.log(2 * np.pi)).sum(axis=-1)


def check_measure(measure: object, of: str) -> None:
    if measure not in ("conditional", "surface"):
        raise ModelError(
            f"The measure of {of} must be 'conditional' or 'surface', not {measure!r}."
        )


def trace_quantity(program: Program, quantity: Quantity, what: str) -> Traced:
    if not (isinstance(quantity, str) or callable(quantity)):
        name = getattr(quantity, "name", None)
        given = f"the variable itself: write {name!r}" if isinstance(name, str) else repr(quantity)
        raise ModelError(f"Give {what} as a name or a function of `p`, not {given}.")
    traced = trace(
        lambda values: evaluate_quantity(quantity, values, what[0].upper() + what[1:]),
        program.values.types,
        what,
    )
    check_indices(traced, what)
    if program.parameters_behind(traced.reads()) and traced.types.dtype.kind != "f":
        raise ModelError(
            f"The dtype of {what} is {traced.types.dtype}, but it must be real and continuous. "
            "Write the difference of the two sides, not a comparison such as `==` or `<`."
        )
    return traced


def _trace_noise(noise: "Distribution", shape: tuple[int, ...], name: str) -> Traced:
    from numpyro.distributions import Distribution, constraints

    what = f"The noise of {name!r}"
    if not isinstance(noise, Distribution):
        raise ModelError(f"{what} must be a NumPyro distribution, such as dist.StudentT(4).")
    support = noise.support
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    if not isinstance(support, type(constraints.real)):
        raise ModelError(f"{what} must be a distribution on the reals, not on {noise.support}.")
    check_broadcast(noise.shape(), shape, what)
    example = jax.ShapeDtypeStruct(shape, np.float64)
    return trace(noise.log_prob, example, f"the noise of {name!r}")
