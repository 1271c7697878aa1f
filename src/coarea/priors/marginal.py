"""The part of a model that decides the distribution of some of its parameters."""

from dataclasses import replace

import numpy as np

from coarea.model.constraint import Constraint
from coarea.model.edits import inverse_among, with_run, without_terms
from coarea.model.problem import Problem
from coarea.model.program import Evaluation, Layout, Program, Values
from coarea.model.traced import Traced
from coarea.planning.gaussian import fit_gaussian
from coarea.planning.probe import Probe
from coarea.target.density import Density


def marginal(model: Problem, wanted: set[str], rng: np.random.Generator) -> Problem:
    """Without the parameters that integrate out, or are independent of the `wanted` ones.

    That saves their cost, and they may then have flat priors.
    """
    program, reads = model.program, term_reads(model)
    links = [behind(program, c) for c in (*model.constraints, *(x.rows for x in model.bounds))]
    while barren := [
        name
        for name in (program.proper & reads.keys()) - wanted.union(*links)
        if not any(name in read for other, read in reads.items() if other != name)
    ]:
        del reads[barren[0]]
    kept = _component(wanted, [*reads.values(), *links])
    terms = {name for name, read in reads.items() if read & kept}
    model = _restricted(model, kept, terms, np.zeros(program.layout.size))
    # One term may be a sum of parts that have nothing to do with each other.
    plain = [read for name, read in reads.items() if name in program.parameters]
    if _component(wanted, [*plain, *links]) >= kept:
        return model
    couplings, centre = _couplings(model, rng)
    kept = _component(wanted, [*couplings, *plain, *links])
    return _restricted(model, kept, {name for name in terms if reads[name] & kept}, centre)


def term_reads(model: Problem) -> dict[str, set[str]]:
    """The parameters of each term. A parameter's own includes what its bounds depend on."""
    whole = model.log_terms
    return {
        name: whole.select(lambda parts, name=name: [x[name] for x in parts if name in x]).reads()  # type: ignore[misc]
        | ({name} & set(model.program.parameters))
        for name in sorted(set().union(*whole.types))
    }


def behind(program: Program, constraint: Constraint) -> set[str]:
    parts = (x for x in (constraint.quantity, constraint.scale) if isinstance(x, Traced))
    return program.parameters_behind(set().union(*(x.reads() for x in parts)))


def _component(start: set[str], groups: list[set[str]]) -> set[str]:
    while (grown := start.union(*(group for group in groups if group & start))) != start:
        start = grown
    return start


def _couplings(model: Problem, rng: np.random.Generator) -> tuple[list[set[str]], np.ndarray]:
    """Each parameter with those whose gradient it changes, and a point where all is finite."""
    layout, probe = model.program.layout, Probe(replace(Density.of(model), constraints=()))
    gaussian = fit_gaussian(probe, rng)
    points, others = (gaussian.draw(rng, 24, np.resize([1.0, 3.0], 24)) for _ in range(2))
    heights, slopes = probe.log_density(points)
    couplings = []
    for name in model.program.parameters:
        is_own = layout.per_coordinate([p.name == name for p in layout])
        new_heights, new_slopes = probe.log_density(np.where(is_own, others, points))
        changed = ~np.isclose(new_slopes, slopes, 1e-9, 0, equal_nan=True).all(axis=0)
        # A wall has no gradient, so one that this parameter meets may involve any other.
        changed |= (np.isfinite(heights) != np.isfinite(new_heights)).any()
        couplings.append({name} | {x for x, where in layout.slices.items() if changed[where].any()})
    return couplings, gaussian.centres[0]


def _restricted(model: Problem, kept: set[str], terms: set[str], point: np.ndarray) -> Problem:
    """The other parameters stay at `point`."""
    program = model.program
    if kept == set(program.parameters):
        return model
    frozen = program.layout.unravel(point)

    def run(free: Values) -> Evaluation:
        evaluation = program.run(frozen | free)
        log_jacobians = {name: evaluation.log_jacobians[name] for name in kept}
        evaluation = without_terms(evaluation, evaluation.terms.keys() - terms)
        return evaluation._replace(log_jacobians=log_jacobians)

    layout = Layout(p for p in program.layout if p.name in kept)
    return replace(
        with_run(model, run, layout=layout, unconstrain=inverse_among(program)),
        bounds=tuple(x for x in model.bounds if behind(program, x.rows) & kept),
        constraints=tuple(c for c in model.constraints if behind(program, c) & kept),
        laws=tuple(law for law in model.laws if law.term in terms),
    )
