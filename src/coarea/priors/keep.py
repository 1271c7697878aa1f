"""Keep the prior of one scalar under any constraints.

They multiply it by their evidence given the scalar. That is the scalar's density under the
constrained prior over its density without them, and is divided out.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from weakref import WeakKeyDictionary

import jax
import numpy as np
from jax import Array

from coarea.compilation import Rowwise, one_blas_thread
from coarea.errors import ImproperError, InfeasibleError, ModelError
from coarea.model.constraint import Constraint
from coarea.model.edits import with_derived, with_law, with_term
from coarea.model.law import Law
from coarea.model.problem import Problem
from coarea.model.traced import Traced, trace
from coarea.planning.gaussian_block import GaussianBlock, NoClosedFormError
from coarea.priors.marginal import marginal
from coarea.priors.preimages import STRAY, Preimages
from coarea.priors.pushforward import PLAIN, covering, push_forward
from coarea.profiles.plain import draws_of
from coarea.profiles.table import Table, points_of
from coarea.target.density import Density

_FEW = np.linspace(0.05, 0.95, 7)
_COORDINATE = "kept coordinate"
_SETTLED: WeakKeyDictionary[Problem, Problem | None] = WeakKeyDictionary()


def settled(model: Problem) -> Problem:
    """The same model, with an estimated term in place of a `keep` that has no closed form."""
    if not any(constraint.keep for constraint in model.constraints):
        return model
    if model not in _SETTLED:
        _SETTLED[model] = _estimated(model)
    return _SETTLED[model] or model


@np.errstate(all="ignore")
def _estimated(model: Problem) -> Problem | None:
    """None if there is a closed form. The seed is fixed, as the estimate is part of the model."""
    program = model.program
    name, *others = sorted({name for c in model.constraints for name in c.keep})
    with one_blas_thread():
        try:
            GaussianBlock(model, np.random.default_rng(0))
            return None
        except NoClosedFormError:
            is_scalar = program.values.types[name].size == 1
            if others or not is_scalar or program.parameters_behind({name}) != {name}:
                raise
        plain = tuple(replace(c, keep=()) for c in model.constraints)
        return _divided(model, name, replace(model, constraints=plain))


def _divided(source: Problem, name: str, model: Problem, far: np.ndarray | None = None) -> Problem:
    """`model` over the evidence of the source's constraints, which covers `far` values too."""
    program = source.program
    origin = program.layout.unravel(np.zeros(program.layout.size))
    if far is not None:
        values = {x: program.values(origin)[x] for x in program.parameters}
        points = (values | {name: x.reshape(values[name].shape)} for x in np.quantile(far, _FEW, 0))
        far = np.array([np.ravel(program.unconstrain(x)[name]) for x in points])
    table, error = _log_evidence(source, name, far)
    model = with_term(model, f"prior kept of {name}", lambda free, _: table(free[name].ravel()))
    ends = [origin | {name: origin[name] + x} for x in table.axes[0][[0, -1]]]
    reach = np.sort([np.ravel(program.values(x)[name]) for x in ends], axis=0)
    quantity = trace(lambda p: p[name], program.values.types, name)
    # It must not hold the source itself, which is the weak key of this result.
    extend = partial(_divided, replace(source), name)
    return with_law(model, Law(name, quantity, "kept", error, tuple(reach), extend=extend))


def _log_evidence(model: Problem, name: str, far: np.ndarray | None) -> tuple[Table, float]:
    """Minus that, along the scalar's unconstrained coordinate, and the error that it leaves."""
    seed = np.random.SeedSequence(0)
    rng = np.random.default_rng(seed)
    bare = replace(model.prior(), constraints=(), bounds=())
    bare = with_derived(bare, _COORDINATE, lambda free, _: free[name].ravel())
    (level,) = bare.constrain(_COORDINATE, name=name).constraints
    own = marginal(bare, {name}, rng)
    try:
        where, _ = draws_of(own, lambda _, p: p[_COORDINATE], 4000, seed.spawn(1)[0])
    except ImproperError:
        raise ModelError(
            f"`keep` cannot hold {name!r}: its prior is improper, and this constraint has no "
            "closed form. Give it a proper prior."
        ) from None
    level = replace(level, value=np.median(where, axis=0))
    tested, where = where[:: len(where) // 1000], where if far is None else covering(where, far)
    log_own, own_error = _log_density(own, level, where, seed)

    kept = tuple(replace(c, keep=()) for c in model.constraints if c.keep)
    constrained = marginal(replace(bare, constraints=kept), {name}, rng)
    _, found = Preimages(constrained, level, rng).reach(tested)
    if np.mean(~found) > STRAY:
        raise InfeasibleError(
            f"`keep` cannot hold {name!r}: for about {np.mean(~found):.1%} of its prior, "
            f"{kept[0].name!r} has no solution. Bound {name!r}, or leave `keep` out."
        )
    profile, error = push_forward(constrained, level, PLAIN, where, log_own, 1.0, seed)
    with_slope = trace(jax.value_and_grad(log_own), where[0], name)
    logs, slopes = Rowwise(Traced.__call__, with_slope, 1, 1)(points_of(profile.axes))
    table = Table.of(profile.axes, profile.energies[:, 0] + logs, profile.forces[..., 0] + slopes)
    return table, float(np.hypot(error, own_error))


def _log_density(
    own: Problem, level: Constraint, where: np.ndarray, seed: np.random.SeedSequence
) -> tuple[Callable[[Array], Array], float]:
    """Of the coordinate without the constraints: exact if nothing else has a say in it."""
    if own.program.layout.size == 1:
        return Density.of(own).log_unconstrained, 0.0
    centre, width = where.mean(), where.std()
    profile, error = push_forward(
        own, level, PLAIN, where, lambda x: -0.5 * (((x - centre) / width) ** 2).sum(), 1.0, seed
    )
    table = profile.best
    return lambda x: -table(x), error
