"""Run the blocks of a program in Stan's order."""

from collections.abc import Callable, Mapping
from math import prod
from typing import Any

import numpy as np

from coarea.frontends.stan import data as stan_data
from coarea.frontends.stan import types
from coarea.frontends.stan.language.source import Source
from coarea.frontends.stan.language.syntax import (
    Node,
    branches,
    declarations,
    parse,
    parts,
    sections,
)
from coarea.frontends.stan.reference import Reference
from coarea.frontends.stan.rewriting import transformed_data
from coarea.frontends.stan.runtime import densities
from coarea.frontends.stan.runtime.lanes import Lanes
from coarea.frontends.stan.runtime.statements import Machine
from coarea.frontends.stan.values import StanError, Value, apply, constant, mismatch
from coarea.model.program import Arrays

LANE = Lanes()
Supply = Callable[[str, types.Type, dict[str, Any]], Any]
"""From a parameter's name, type and bounds to its value."""


class Blocks:
    """The data and the transformed data are computed once, here."""

    def __init__(self, source: Source, tree: Node, data: Mapping[str, Any]) -> None:
        self.source, self.sections = source, sections(tree)
        self._functions: dict[str, list[Node]] = {}
        for function in tree.find_data("function"):
            if parts(function)[3:]:
                self._functions.setdefault(str(parts(function)[1]), []).append(function)
        self._constants: dict[str, tuple[Value, bool]] = {}
        self.data: Arrays = {}
        machine = self.machine()
        for name, node in self.declared("data"):
            with machine.at(node, name):
                kind = machine.declared(node, LANE)
                self.data[name] = stan_data.variable(data, name, kind)
                machine.define(name, constant(self.data[name], kind.axes), LANE, from_data=True)
            self._validate(machine, name, node)
        if any(parts(x)[0].endswith("_rng") for x in self._calls("transformed data")):
            self._draw_transformed_data(machine, tree)
        else:
            self.transform(machine, "transformed data")
        self._constants = {
            name: (read(machine, name), x.from_data) for name, x in machine.scope.items()
        }
        self.types: dict[str, types.Type] = {}
        """Of the parameters and the transformed parameters."""
        for name, node in (*self.declared("parameters"), *self.declared("transformed parameters")):
            with machine.at(node, name):
                self.types[name] = machine.declared(node, LANE)

    def declared(self, section: str) -> list[tuple[str, Node]]:
        return list(declarations(self.sections.get(section)))

    def machine(self) -> Machine:
        """One that knows the data and the functions."""
        machine = Machine(self.source, self._functions)
        for name, (value, from_data) in self._constants.items():
            machine.define(name, value, LANE, from_data)
        return machine

    def with_parameters(self, supply: Supply) -> Machine:
        machine = self.machine()
        for name, node in self.declared("parameters"):
            kind = self.types[name]
            with machine.at(node, name):
                if prod(kind.free_shape):
                    value = supply(name, kind, _bounds(machine, node, kind))
                else:
                    value = kind.only_value
                machine.define(name, Value(value[None], kind.axes), LANE)
        return machine

    def run(self, machine: Machine, section: str) -> None:
        if section in self.sections:
            machine.run(branches(self.sections[section])[1:], LANE)

    def transform(self, machine: Machine, section: str) -> None:
        self.run(machine, section)
        for name, node in self.declared(section):
            self._validate(machine, name, node)

    def _calls(self, section: str) -> list[Node]:
        return [*self.sections[section].find_data("call")] if section in self.sections else []

    def _draw_transformed_data(self, machine: Machine, tree: Node) -> None:
        """stanli draws them. Its seed is fixed, so the whole program gets the same ones there."""
        source, declared = transformed_data(self.source, tree), self.declared("transformed data")
        copies = [f"coarea_{name}" for name, _ in declared]
        stan = Reference.of(source, parse(source), self.data, copies)
        drawn = stan.generate(np.zeros((1, 1, 0)), stan.columns(copies), np.zeros(1, int))
        for name, node in declared:
            kind = machine.declared(node, LANE)
            array = drawn.get(f"coarea_{name}", np.zeros(0)).reshape(kind.shape)
            value = constant(array.astype(int if kind.is_int else float), kind.axes)
            machine.define(name, value, LANE, from_data=True)

    def _validate(self, machine: Machine, name: str, node: Node) -> None:
        with machine.at(node, name):
            kind, value = machine.declared(node, LANE), read(machine, name)
            tests = {}
            if kind.is_structured and all(kind.shape):
                tests[f"a valid {kind.base}"] = apply(
                    types.STRUCTURED[kind.base][2], "", value
                ).array
            for side, bound in _bounds(machine, node, kind).items():
                if side in ("lower", "upper"):
                    holds = value.array >= bound if side == "lower" else value.array <= bound
                    tests[f"within its {side} bound"] = holds
            for condition, holds in tests.items():
                if not isinstance(holds, np.ndarray):
                    densities.guard(machine, node, f"bounds of {name}", Value(holds), LANE)
                elif not holds.all():
                    index = np.argwhere(~holds[0])[0]
                    label = f"{name}{(index + 1).tolist() or ''}"
                    shown = "" if kind.is_structured else f": it is {value.array[0][*index]}"
                    raise StanError(f"{label} is not {condition}{shown}.")


def read(machine: Machine, name: str) -> Value:
    store = machine.scope[name]
    return Value(store.read(LANE), store.axes)


def _bounds(machine: Machine, node: Node, kind: types.Type) -> dict[str, Any]:
    bounds = machine.bounds(node, LANE)
    for bound in bounds.values():
        if bound.shape != kind.shape[len(kind.shape) - len(bound.shape) :]:
            raise mismatch(kind, bound)
    arrays = {side: bound.array.reshape(bound.shape) for side, bound in bounds.items()}
    ends = [arrays.get("lower"), arrays.get("upper")]
    if all(isinstance(x, np.ndarray) for x in ends) and np.any(ends[0] > ends[1]):  # type: ignore[operator]
        raise StanError("the lower bound is above the upper bound.")
    return arrays
