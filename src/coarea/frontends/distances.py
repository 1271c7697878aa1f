"""Arithmetic on values that are marked with the exact log of their distance from a bound.

Every rule holds up to rounding. Where none applies, the result only has no marks.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

SMALLEST = 1e-300
"""How close a value comes to a bound of 0, so that a change of units does not flush it to 0."""
_ROUNDING = 4 * np.finfo(float).eps


class Distance(NamedTuple):
    """Stands for anchor + factor × exp(log). A part is a `float` if it is known when tracing."""

    anchor: Any
    factor: Any
    log: Any

    @property
    def is_from_zero(self) -> bool:
        return _is(self.anchor, 0)


class Marked(NamedTuple):
    """An array, with what is known of its distances from a lower and an upper bound."""

    array: Any = None
    above: Distance | None = None
    below: Distance | None = None
    number: float | None = None
    """The value of all its elements, if they have one that is known when tracing."""
    is_data: bool = False
    """Whether that number comes from data, which must not become a part of the program."""

    @property
    def as_anchor(self) -> Any:
        """A known anchor decides only whether a log is exact, so it may come from data."""
        return self.array if self.number is None else self.number

    @property
    def as_factor(self) -> Any:
        return self.array if self.is_data else self.as_anchor

    @property
    def marks(self) -> list[Distance]:
        return [x for x in (self.above, self.below) if x]

    @property
    def rank(self) -> int:
        """Of two operands, the marks of the higher are followed. A varying bound ranks highest."""
        return max((1 if isinstance(x.anchor, float) else 2 for x in self.marks), default=0)

    def mapped(self, change: Callable[[Distance], Distance | None]) -> "Marked":
        above, below = (x and change(x) for x in (self.above, self.below))
        return Marked(None, above, below)


def constant(number: float) -> Marked:
    return Marked(number, number=number)


def log_shares(logit: Array) -> tuple[Array, Array]:
    """The logs of expit(logit) and expit(-logit), from one exponential."""
    # `maximum` would get the slope wrong at zero.
    is_positive, zero = logit > 0, lax.full_like(logit, 0)
    positive, negative = lax.select(is_positive, logit, zero), lax.select(is_positive, zero, logit)
    tail = lax.log1p(lax.exp(negative - positive))
    return negative - tail, -positive - tail


def between(lower: Marked, upper: Marked, logit: Array) -> Marked:
    """The marks of lower + (upper - lower) × expit(logit)."""
    width, (above, below) = upper.as_factor - lower.as_factor, log_shares(logit)
    return Marked(
        None, Distance(lower.as_anchor, width, above), Distance(upper.as_anchor, -width, below)
    )


def exponential(log: Array) -> Marked:
    """The marks of exp(log), which as a share of a simplex may be near 1 as well as 0."""
    is_small = log < -math.log(2)
    rest = lax.log1p(-lax.exp(jnp.where(is_small, log, -np.inf)))
    below = Distance(1.0, jnp.where(is_small, -1.0, lax.expm1(log)), rest)
    return Marked(None, Distance(0.0, 1.0, log), below)


def negated(x: Marked) -> Marked:
    marks = x.mapped(lambda d: Distance(-d.anchor, -d.factor, d.log))
    number = None if x.number is None else -x.number
    return Marked(-x.array, marks.below, marks.above, number, x.is_data)


def added(x: Marked, y: Marked) -> Marked:
    x, y = (x, y) if x.rank >= y.rank else (y, x)
    # Following a fixed bound through any sum would put a test in many an ordinary model.
    if y.number is None and x.rank < 2:
        return Marked()

    def shifted(d: Distance) -> Distance:
        anchor = d.anchor + (y.as_anchor if isinstance(d.anchor, float) else y.as_factor)
        is_cancelled = abs(anchor) <= _ROUNDING * abs(d.anchor)
        if isinstance(anchor, float):
            return d._replace(anchor=0.0 if is_cancelled else anchor)
        return d._replace(anchor=jnp.where(is_cancelled, 0.0, anchor))

    return x.mapped(shifted)


def multiplied(x: Marked, y: Marked) -> Marked:
    x, y = (x, y) if x.rank >= y.rank else (y, x)
    if y.number is not None and y.number < 0:
        x, y = negated(x), negated(y)

    def scaled(d: Distance) -> Distance | None:
        if d.is_from_zero and y.above and y.above.is_from_zero:
            return Distance(0.0, d.factor * y.above.factor, d.log + y.above.log)
        if d.is_from_zero:
            return d._replace(factor=d.factor * y.as_factor)
        if y.number is None and x.rank < 2:
            return None
        scale = y.as_anchor if isinstance(d.anchor, float) else y.as_factor
        return Distance(d.anchor * scale, d.factor * y.as_factor, d.log)

    return x.mapped(scaled)


def divided(x: Marked, y: Marked) -> Marked:
    number = 1 / y.number if y.number else None
    inverse = raised(y, -1.0)._replace(array=1 / y.array, number=number, is_data=y.is_data)
    return multiplied(x, inverse)


def raised(x: Marked, exponent: Any) -> Marked:
    if not (x.above and x.above.is_from_zero):
        return Marked()
    _, factor, log = x.above
    above = Distance(0.0, 1.0 if _is(factor, 1) else jnp.power(factor, exponent), exponent * log)
    if not (_is(factor, 1) and x.below and _is(x.below.anchor, 1)):
        return Marked(None, above)
    # A power of a number just below 1 is near 1 too, as in a Kumaraswamy density.
    is_close = x.below.log < math.log(SMALLEST)
    rest = jnp.where(is_close, exponent * x.below.factor, jnp.expm1(above.log))
    return Marked(None, above, Distance(1.0, rest, jnp.where(is_close, x.below.log, 0.0)))


def smaller(x: Marked, limit: Marked) -> Marked:
    """The marks of a minimum whose limit, within rounding of the other's bound, stands for it.

    NumPyro clips probabilities so, only to keep their logs finite.
    """
    x, limit = (x, limit) if x.marks else (limit, x)
    if x.below is None or limit.number is None or not isinstance(x.below.anchor, float):
        return Marked()
    anchor, factor, log = x.below
    if abs(anchor - limit.number) > _ROUNDING * abs(anchor) + SMALLEST:
        return Marked()
    if isinstance(factor, float) and factor < 0:
        return x
    is_below = factor < 0
    factor = jnp.where(is_below, factor, limit.number - anchor)
    return Marked(below=Distance(anchor, factor, jnp.where(is_below, log, 0.0)))


def larger(x: Marked, y: Marked) -> Marked:
    return negated(smaller(negated(x), negated(y))._replace(array=0.0))


def sign_of_difference(x: Marked, y: Marked) -> float:
    """A number with the sign of x - y if the marks settle it, as in a test of a support; or 0."""
    if y.marks and not x.marks:
        return -sign_of_difference(y, x)
    for anchor, factor, _ in x.marks:
        is_known = all(isinstance(part, float) for part in (anchor, factor, y.number))
        if is_known and factor and (anchor - y.number) * factor >= 0:
            return factor
    return 0.0


def as_distance(x: Marked, like: Distance) -> Distance:
    """A value with no mark, in a form that keeps as much of `like` known as it can."""
    anchor = like.anchor if isinstance(like.anchor, float) else 0.0
    rest = x.as_factor - anchor
    if isinstance(rest, float) and isinstance(like.factor, float) and rest * like.factor > 0:
        return Distance(anchor, like.factor, math.log(rest / like.factor))
    return Distance(anchor, rest, 0.0)


def log_and_factor(x: Marked) -> tuple[Any, Any] | None:
    """A log and a factor with x = factor × exp(log), if the marks give them."""
    if x.above is None:
        return None
    anchor, factor, log = x.above
    if isinstance(anchor, float):
        return (log, factor) if anchor == 0 else None
    plain = anchor + factor * jnp.exp(log)
    return jnp.where(anchor == 0, log, 0.0), jnp.where(anchor == 0, factor, plain)


def _is(part: Any, number: float) -> bool:
    return isinstance(part, float) and part == number
