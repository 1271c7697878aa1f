"""Derive a model with another program."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from jax import Array

from coarea.model.law import Law
from coarea.model.problem import Problem
from coarea.model.program import Evaluation, Program, Values
from coarea.model.traced import trace

Function = Callable[[Values, Values], Array]
"""Of the unconstrained coordinates and the values, both by name."""


def with_run(model: Problem, run: Callable[[Values], Evaluation], **changes: Any) -> Problem:
    """`changes` are to the program's other fields."""
    traced = trace(run, changes.get("layout", model.program.layout).types, "the model")
    return replace(model, program=replace(model.program, run=traced, **changes))


def inverse_among(program: Program) -> Callable[[Values], Values]:
    """Its `unconstrain`, for a program that has lost some of its parameters."""

    def unconstrain(values: Values) -> Values:
        defaults = program.values(program.layout.unravel(np.zeros(program.layout.size)))
        free = program.unconstrain({x: values.get(x, defaults[x]) for x in program.parameters})
        return {name: free[name] for name in values}

    return unconstrain


def with_term(model: Problem, name: str, term: Function) -> Problem:
    def run(free: Values) -> Evaluation:
        evaluation = model.program.run(free)
        return evaluation._replace(terms=evaluation.terms | {name: term(free, evaluation.values)})

    return with_run(model, run)


def with_law(model: Problem, law: Law) -> Problem:
    """In place of an earlier estimate of it, if there is one."""
    laws = {(x.name, x.method == "kept"): x for x in (*model.laws, law)}
    return replace(model, laws=tuple(laws.values()))


def with_derived(model: Problem, name: str, value: Function) -> Problem:
    def run(free: Values) -> Evaluation:
        evaluation = model.program.run(free)
        values = evaluation.values
        return evaluation._replace(values=values | {name: value(free, values)})

    return with_run(model, run, derived=(*model.program.derived, name))


def without_terms(evaluation: Evaluation, names: set[str]) -> Evaluation:
    def rest(by_name: dict[str, Any]) -> dict[str, Any]:
        return {name: x for name, x in by_name.items() if name not in names}

    return evaluation._replace(
        terms=rest(evaluation.terms),
        subjects=rest(evaluation.subjects),
        normals=rest(evaluation.normals),
    )
