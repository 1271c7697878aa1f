"""Treat the normal terms of a model's density as the soft constraints that they are.

y ~ Normal(f(θ), σ) is the constraint f(θ) = y + σ × noise, so it can be lifted. Most such terms
are ordinary likelihoods, for which even a close look would be a loss of time. So only those that
leave a thin ridge in the model as it is written are restated, and `choose_lifted` judges those.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from math import prod

import numpy as np

from coarea.errors import CoareaError
from coarea.geometry.sparse import MAX_ENTRIES
from coarea.model.constraint import state_constraint
from coarea.model.linearity import is_affine
from coarea.model.model import Model
from coarea.reduction.lifting import Method
from coarea.reduction.reduce import Reduction, reduce

# How many times longer than wide a ridge must be, for each gradient that a lifted step costs.
_THIN = 10.0
# A sparse solver costs about this many gradients, whatever the size.
_SPARSE_COST = 12
# With more rows than coordinates, a straight ridge is one that the metric learns, up to this.
_THIN_IF_TALL = 1000.0
_FEW_ROWS, _TALL_ENTRIES = 100, 50_000
# A sum of this many coordinates can be tight without narrowing any one of them.
_LONG_SUM = 8


def reductions(
    model: Model, method: Method, normals: Method, rng: np.random.Generator, init: np.ndarray | None
) -> Iterator[Reduction]:
    """Targets with the same law, the fastest first. The last is the model as it is written.

    `method` is for the model's constraints, and `normals` for its normal terms.
    """
    terms = [] if normals == "penalty" else _terms(model)
    written = None if terms and normals == "manifold" else reduce(model, method, rng, init)
    thinness = _thinness(written) if written and terms else np.inf
    terms = [term for term in terms if not written or thinness >= term.least_thinness]
    while terms:
        paying: list[_Term] = []
        with suppress(CoareaError):  # The model as written says whether it is at fault.
            reduction = reduce(_restated(model, terms), method, rng.spawn(1)[0], init)
            paying = [term for term in terms if term.pays(reduction, thinness)]
        if paying == terms:
            yield reduction
            break
        terms = paying
    yield written or reduce(model, method, rng, init)


class _Term:
    def __init__(self, model: Model, name: str) -> None:
        program, self.name = model.program, name
        gap, scale = (program.run.select(lambda run, i=i: run.normals[name][i]) for i in (0, 1))  # type: ignore[misc]
        self.rows = gap.types.size
        self.coordinates = sum(prod(p.free_shape) for p in program.layout if p.name in gap.reads())
        self._is_straight = is_affine(gap)
        self.fixed_scale = None if scale.reads() else scale

    @property
    def least_thinness(self) -> float:
        """Of a ridge that it may pay to lift this term for."""
        m, n = self.rows, self.coordinates
        if m > n and self._is_straight:
            return _THIN_IF_TALL if m <= _FEW_ROWS and n > 1 else np.inf
        if m > n:
            return _THIN * n if m * n <= _TALL_ENTRIES else np.inf
        if self._is_straight and self.fixed_scale:
            return 0.0 if _LONG_SUM * m <= n and m * n <= MAX_ENTRIES else _THIN
        return _THIN * min(m, _SPARSE_COST)

    def pays(self, reduction: Reduction, thinness: float) -> bool:
        target = reduction.target
        pairs = zip(target.density.constraints, target.lifted, strict=True)
        is_penalty = any(c.quantity.reads() == {self.gap} and not lifted for c, lifted in pairs)
        is_dear = target.solver == "dense" and thinness < _THIN * min(self.rows, self.coordinates)
        return not (is_penalty or is_dear)

    @property
    def gap(self) -> str:
        return f"gap of {self.name}"

    @property
    def scale(self) -> str:
        return f"scale of {self.name}"


def _terms(model: Model) -> list[_Term]:
    program = model.program
    # A parameter's own prior is no constraint, and `keep` is defined by the prior as written.
    names = program.run.types.normals.keys() - set(program.parameters)
    if any(constraint.keep for constraint in model.constraints):
        names &= program.likelihood
    if not model.has_likelihood:
        names -= program.likelihood
    terms = (_Term(model, name) for name in sorted(names))
    return [term for term in terms if term.rows and term.coordinates]


def _thinness(reduction: Reduction) -> float:
    """Rough fits stop where they meet a ridge, so they lie as many widths apart as it is thin."""
    cloud = reduction.starts.landscape.cloud
    return float(np.max(np.ptp(cloud.centres, axis=0) / cloud.scale))


def _restated(model: Model, terms: list[_Term]) -> Model:
    program, names = model.program, {term.name for term in terms}
    run = program.run.select(
        lambda run: run._replace(
            values=run.values
            | {x.gap: run.normals[x.name][0] for x in terms}
            | {x.scale: run.normals[x.name][1] for x in terms if not x.fixed_scale},
            terms={name: term for name, term in run.terms.items() if name not in names},
        )
    )
    program, constraints = replace(program, run=run), model.constraints
    for term in terms:
        scale = np.asarray(term.fixed_scale.given({})) if term.fixed_scale else term.scale
        if term.fixed_scale and not np.all(np.greater(scale, 0)):
            raise CoareaError(f"The scale of {term.name!r} is not positive.")
        label = program.sources.get(term.name, term.name)
        constraints += state_constraint(
            program, term.gap, 0.0, scale, None, "conditional", (), label
        )
    return replace(model, program=program, constraints=constraints)
