"""Restate the normal terms of a model's density as the soft constraints that they are.

y ~ Normal(f(θ), σ) is the constraint f(θ) = y + σ × noise, and in that form it can be lifted.
"""

from dataclasses import replace

import numpy as np

from coarea.errors import ModelError
from coarea.model.constraint import Constraint, state_constraint
from coarea.model.edits import without_terms
from coarea.model.linearity import is_affine
from coarea.model.problem import Problem
from coarea.model.program import Program, likelihood_name


class NormalTerm:
    def __init__(self, program: Program, name: str) -> None:
        residual = program.run.select(lambda run: run.normals[name][0])
        scale = program.run.select(lambda run: run.normals[name][1])
        self.name, self.residual_name, self.scale_name = (
            name,
            f"residual of {name}",
            f"scale of {name}",
        )
        self.rows, reads = residual.types.size, residual.reads()
        self.coordinates = program.layout.size_of(reads)
        """How many the residual may depend on."""
        self.is_straight, self.has_free_scale = is_affine(residual), bool(scale.reads())
        self._scale = scale

    def constraints(self, program: Program) -> tuple[Constraint, ...]:
        """On a program that has the residual and the scale among its values."""
        scale = self.scale_name if self.has_free_scale else np.asarray(self._scale.given({}))
        if not self.has_free_scale and not np.greater(scale, 0).all():
            raise ModelError(f"The scale of {self.name!r} is not positive.")
        label = program.sources.get(self.name, self.name)
        return state_constraint(
            program, self.residual_name, 0.0, scale, None, "conditional", (), label
        )


def normal_terms(model: Problem) -> list[NormalTerm]:
    program = model.program
    # A parameter's own prior is no constraint, and `keep` is defined by the prior as written.
    names = program.run.types.normals.keys() - set(program.parameters)
    if any(constraint.keep for constraint in model.constraints):
        names &= program.likelihood
    if not model.has_likelihood:
        names -= program.likelihood
    terms = (NormalTerm(program, name) for name in sorted(names))
    return [term for term in terms if term.rows and term.coordinates]


def restated[P: Problem](model: P, terms: list[NormalTerm]) -> P:
    """The same distribution, with a constraint in place of each of these terms."""
    names = {term.name for term in terms}
    run = model.program.run.select(
        lambda run: without_terms(run, names)._replace(
            values=run.values
            | {x.residual_name: run.normals[x.name][0] for x in terms}
            | {likelihood_name(x.name): run.terms[x.name] for x in terms}
            | {x.scale_name: run.normals[x.name][1] for x in terms if x.has_free_scale},
        )
    )
    program = replace(model.program, run=run)
    added = [constraint for term in terms for constraint in term.constraints(program)]
    return replace(model, program=program, constraints=(*model.constraints, *added))
