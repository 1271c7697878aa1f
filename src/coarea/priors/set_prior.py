"""Give a quantity a distribution: multiply the prior by the new density over the old."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy, deepcopy
from dataclasses import replace
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import Distribution
from numpyro.distributions.transforms import biject_to

from coarea.arguments import seed_sequence
from coarea.compilation import Rowwise, jit, one_blas_thread
from coarea.errors import ImproperError, ModelError
from coarea.model.constraint import Constraint, trace_quantity
from coarea.model.edits import with_law, with_term
from coarea.model.law import Law
from coarea.model.problem import Problem
from coarea.model.program import Evaluation, Layout, Parameter, Program, Values
from coarea.model.quantity import Quantity, check_broadcast
from coarea.model.traced import Traced, trace
from coarea.planning.stages import simplified
from coarea.priors.keep import settled
from coarea.priors.marginal import behind, marginal
from coarea.priors.preimages import STRAY, Preimages
from coarea.priors.pushforward import Bijection, covering, push_forward
from coarea.priors.square import Square
from coarea.profiles.plain import draws_of
from coarea.target.density import Density, join
from coarea.target.tied import is_bounded

_DRAWS, _TESTED = 20_000, 2000


def set_prior(
    model: Problem,
    quantity: Quantity,
    distribution: Distribution,
    auxiliary: Quantity | Sequence[Quantity] | None,
    pooling: float,
    name: str,
    seed: int,
) -> Problem:
    if not (isinstance(pooling, Real) and 0 <= pooling <= 1):
        raise ModelError(f"`pooling` must lie between 0 and 1, not {pooling!r}.")
    (constraint,) = replace(model, constraints=()).constrain(quantity, name=name).constraints
    wanted = _Wanted(distribution, constraint, seed_sequence(seed))
    if not pooling:
        return model
    # A second prior for one quantity replaces the first, by dividing it out like any other term.
    while any(law.name == name for law in model.laws):
        name += "'"
    # Flat parameters take their widths from this value, so it must show the distribution's size.
    low, high = np.quantile(wanted.draws, [0.16, 0.84], axis=0)
    constraint = replace(constraint, name=name, value=np.where(high > -low, high, low))
    with one_blas_thread(), np.errstate(all="ignore"):
        return _Setter(model, constraint, wanted, float(pooling)).applied(auxiliary)


class _Wanted:
    """The law, as a density of the flattened quantity."""

    def __init__(
        self, distribution: Distribution, constraint: Constraint, seed: np.random.SeedSequence
    ) -> None:
        what, shape = f"The distribution of {constraint.name!r}", constraint.shape
        if not isinstance(distribution, Distribution) or distribution.support.is_discrete:
            raise ModelError(
                f"{what} must be a continuous NumPyro distribution, such as dist.Normal()."
            )
        check_broadcast(distribution.shape(), shape, what)
        self.distribution = distribution.expand(shape[: len(shape) - distribution.event_dim])
        self.seed, self._shape, support = seed, shape, distribution.support
        with suppress(NotImplementedError):
            if tuple((transform := biject_to(support)).inverse_shape(shape)) == shape:
                self.chart = Bijection(
                    lambda x: transform(x.reshape(shape)).ravel(),
                    lambda x: transform.inv(x.reshape(shape)).ravel(),
                    lambda x: transform.log_abs_det_jacobian(
                        y := x.reshape(shape), transform(y)
                    ).sum(),
                )
                self.draws = self._draw(int(np.clip(4e5 // constraint.size, 16, _DRAWS)))
        if not hasattr(self, "chart"):
            raise ModelError(
                f"{what} lies on {support}, which has fewer dimensions than the quantity. Give "
                "the distribution of the elements that are free."
            )
        if not np.isfinite(self.draws).all() or not np.any(support(self.draws.reshape(-1, *shape))):
            raise ModelError(f"{what} has no valid draws. Check its arguments.")

    def log_density(self, value: Array) -> Array:
        value = value.reshape(self._shape)
        inside = jnp.all(self.distribution.support(value))
        return jnp.where(inside, self.distribution.log_prob(value).sum(), -jnp.inf)

    def in_chart(self, point: Array) -> Array:
        return self.log_density(self.chart.forward(point)) + self.chart.log_det(point)

    def charted(self, values: np.ndarray) -> np.ndarray:
        points = np.asarray(jit(jax.vmap(self.chart.inverse))(values))
        return points[np.isfinite(points).all(axis=1)]

    def _draw(self, count: int) -> np.ndarray:
        key = jax.random.key(self.seed.generate_state(1)[0])
        try:
            return np.asarray(self.distribution.sample(key, (count,))).reshape(count, -1)
        except NotImplementedError:  # Users' own distributions often have only a density.
            seed = self.seed.spawn(1)[0]
            return draws_of(self._as_model(), lambda _, p: p["value"], count // 4, seed)[0]

    def _as_model(self) -> Problem:
        def run(free: Values) -> Evaluation:
            value = self.chart.forward(free["value"])
            terms = {"value": self.log_density(value)}
            return Evaluation({"value": value}, terms, {}, {"value": log_det(free["value"])})

        log_det, size = self.chart.log_det, int(np.prod(self._shape))
        support = self.distribution.support
        layout = Layout([Parameter("value", (size,), True, is_bounded(support, self._shape))])
        traced = trace(run, layout.types, "the distribution")
        return Problem(Program(layout, (), traced, dict, frozenset()))


class _Setter:
    def __init__(
        self, model: Problem, constraint: Constraint, wanted: _Wanted, power: float
    ) -> None:
        self._model, self._constraint, self._wanted, self._power = model, constraint, wanted, power
        self._seed, self._rng = wanted.seed, np.random.default_rng(wanted.seed.spawn(1)[0])

    def applied(self, auxiliary: Quantity | Sequence[Quantity] | None) -> Problem:
        model, size = self._model, self._constraint.size
        prior, preimages = self._survey(model, self._constraint)
        if prior.bounds:
            self._reach(Preimages(simplified(prior)[0], self._constraint, self._rng))
        points = self._reach(preimages)
        if auxiliary is not None:
            return self._padded(auxiliary, points, preimages)
        if preimages.involved.sum() == size:
            square = Square(prior, preimages, points)
            if square.stands_alone:
                model = square.divided(model, self._power, self._constraint.name)
                if square.n_branches > 1:
                    return self._with_law(model, "exact, summed over branches")
                return self._with_law(
                    model, "exact Jacobian", is_plain=not self._has_walls(preimages)
                )
        return self._estimated(model, prior)

    def _survey(self, model: Problem, constraint: Constraint) -> tuple[Problem, Preimages]:
        prior = marginal(settled(model.prior()), behind(model.program, constraint), self._rng)
        for where in prior.program.hidden_data():
            raise ModelError(
                f"The statement at {where} counts as prior, but seems to hold data, which "
                f"setting the prior of {constraint.name!r} would erase. Put the data alone on its "
                "left side, as in y ~ normal(mu, sigma), or observe them."
            )
        return prior, Preimages(prior, constraint, self._rng)

    def _reach(self, preimages: Preimages) -> np.ndarray:
        """Points for draws of the distribution, which must nearly all have one."""
        draws = self._wanted.draws
        count = preimages.landscape.probe.affordable(_TESTED, 4)
        for values in (draws[self._rng.choice(len(draws), min(x, count))] for x in (64, count)):
            points, found = preimages.reach(values)
            if np.mean(~found) > (0.1 if len(values) < count else STRAY):
                missed = values[~found]
                example = missed[np.argmin(np.abs(missed - self._constraint.value).sum(axis=1))]
                raise ModelError(
                    f"The distribution puts about {np.mean(~found):.1%} of its mass where "
                    f"{self._constraint.name!r} cannot go, such as "
                    f"{np.array2string(example.squeeze(), precision=4, threshold=6)}: no "
                    "parameters that the prior allows give that value. Truncate the distribution, "
                    "or choose one with the right support."
                )
        return points[found]

    def _has_walls(self, preimages: Preimages) -> bool:
        values = preimages.values(preimages.landscape.scatter(64))
        values = values[np.isfinite(values).all(axis=1)].reshape(-1, *self._constraint.shape)
        return not np.all(self._wanted.distribution.support(values))

    def _padded(
        self, auxiliary: Quantity | Sequence[Quantity], points: np.ndarray, own: Preimages
    ) -> Problem:
        model, constraint = self._model, self._constraint
        spares: Any = auxiliary if isinstance(auxiliary, list | tuple) else [auxiliary]
        parts = [
            constraint.quantity,
            *(trace_quantity(model.program, x, "`auxiliary`") for x in spares),
        ]
        bare = replace(model, constraints=())
        (joint,) = bare.constrain(
            lambda p: join([x(p).ravel() for x in parts]), name=constraint.name
        ).constraints
        values = own.landscape.density.values(points[0])
        prior, preimages = self._survey(
            model, replace(joint, value=np.array(joint.residual(values)))
        )
        if (inputs := preimages.involved.sum()) != joint.size:
            raise ModelError(
                f"With `auxiliary`, {constraint.name!r} maps {inputs} numbers to {joint.size}, so "
                f"it has no Jacobian determinant. Give it {inputs - constraint.size} spare ones."
            )
        points = preimages.landscape.gaussian.draw(self._rng, 64, 1.0)
        points = points[np.isfinite(preimages.landscape.probe.log_density(points)[0])]
        square = Square(prior, preimages, points)
        model = with_term(
            model, f"Jacobian of {constraint.name}", lambda free, _: square.log_jacobian(free)
        )
        is_free = not (prior.constraints or prior.bounds)
        if square.n_branches == 1 and is_free and self._is_product(preimages, points):
            return self._with_law(model, "exact padded Jacobian")
        prior = marginal(settled(model.prior()), square.inputs, self._rng)
        return self._estimated(square.with_side(model, constraint.name), prior)

    def _is_product(self, preimages: Preimages, points: np.ndarray) -> bool:
        """Whether the spares have the same range and prior whatever the quantity is."""
        values, size = preimages.values(points), self._constraint.size
        values[:, :size] = np.resize(self._wanted.draws, (len(values), size))
        moved, found = preimages.reach(values)
        moved = np.where(preimages.involved, moved, points)
        terms = Rowwise(Density.log_terms, preimages.landscape.density, *points.shape[1:] * 2)
        before, after = (np.sum(list(terms(x)[0].values()), axis=0) for x in (points, moved))
        return bool(found.mean() > 0.9 and np.allclose(before[found], after[found], 1e-7, 1e-7))

    def _estimated(self, model: Problem, prior: Problem, far: np.ndarray | None = None) -> Problem:
        """`far` holds values that the estimate must cover, apart from the distribution's."""
        constraint, wanted, chart = self._constraint, self._wanted, self._wanted.chart
        if constraint.size > 2:
            raise ModelError(
                f"{constraint.name!r} has {constraint.size} elements, and its density under the "
                "prior has no closed form. That can be estimated for one or two. Set the prior of "
                "fewer elements, or give each its own call if they are independent."
            )
        # Seeds are spawned as it goes, and each extension must start from the same one.
        spawned, where = deepcopy(self._seed), self._where(prior)
        try:
            profile, error = push_forward(
                prior,
                constraint,
                chart,
                where if far is None else covering(where, wanted.charted(far)),
                wanted.in_chart,
                self._power,
                self._seed,
            )
        except ImproperError as cause:
            raise ImproperError(
                f"The prior has infinite mass at each value of {constraint.name!r}, so there is no "
                f"density to divide by. {cause} Or say with `auxiliary` what is to stay flat."
            ) from None
        table = profile.best

        def log_old(value: Array) -> Array:
            point = chart.inverse(value.ravel())
            return -table(point) - chart.log_det(point)

        def extend(later: Problem, far: np.ndarray) -> Problem:
            setter = copy(self)
            setter._seed = deepcopy(spawned)
            return setter._estimated(later, prior, far)

        reach = tuple(np.sort([chart.forward(x) for x in table.corners], axis=0))
        return self._with_law(model, "estimated", log_old, error=error, reach=reach, extend=extend)

    def _where(self, prior: Problem) -> np.ndarray:
        """A pooled distribution is wider than the new one, and lies between it and the old."""
        points = self._wanted.charted(self._wanted.draws)
        if self._power < 1:
            centre = np.median(points, axis=0)
            points = centre + (points - centre) / np.sqrt(max(self._power, 0.25))
            with suppress(ImproperError):
                quantity, count = self._constraint.quantity, len(points) // 4
                old, _ = draws_of(prior, lambda _, p: quantity(p), count, self._seed.spawn(1)[0])
                points = np.vstack([points, self._wanted.charted(old)])
        return points

    def _with_law(
        self,
        model: Problem,
        method: str,
        log_old: Callable[[Array], Any] = lambda _: 0.0,
        is_plain: bool = False,
        **estimate: Any,
    ) -> Problem:
        """A plain distribution needs no coordinate of its own."""
        name, quantity = self._constraint.name, self._constraint.quantity

        def log_weight(value: Array) -> Array:
            new = self._wanted.log_density(value)
            return jnp.where(new > -jnp.inf, self._power * (new - log_old(value)), -jnp.inf)

        weight: Traced = trace(log_weight, quantity.types, f"the distribution of {name!r}")
        law = Law(name, quantity, method, **estimate)
        law = replace(law, distribution=self._wanted.distribution, before=self._model)
        model = with_term(model, law.term, lambda _, values: weight(quantity(values)))
        return with_law(model, replace(law, log_weight=None if is_plain else weight))
