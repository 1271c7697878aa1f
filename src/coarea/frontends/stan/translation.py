"""A Stan program with its data, as a `Model`."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from coarea.compilation import jit
from coarea.errors import ModelError
from coarea.frontends.stan.agreement import Comparison
from coarea.frontends.stan.blocks import Blocks, read
from coarea.frontends.stan.data import Data, read_data
from coarea.frontends.stan.language.source import read_source
from coarea.frontends.stan.language.syntax import UnparsedError, parse, parts, word
from coarea.frontends.stan.reference import Reference, check_types
from coarea.frontends.stan.rewriting import comparable, precise
from coarea.frontends.stan.terms import Terms
from coarea.frontends.stan.types import Type
from coarea.frontends.stan.values import xp
from coarea.model.program import Arrays, Evaluation, Layout, Parameter, Program, Values
from coarea.model.traced import trace
from coarea.public import Model

_TOLERANCE = 1e-6
# Stan only approximates the slopes of solvers and of distribution functions.
_APPROXIMATED = re.compile(r"ode_|_ode|cdf|probit|skew_normal|exp_mod|gamma_[pq]|\bT\s*\[")
_LOOSE_TOLERANCE = 1e-3


class Translation:
    def __init__(self, path: str | os.PathLike[str], data: Data = None) -> None:
        if not isinstance(path, str | os.PathLike):
            raise ModelError(
                f"`from_stan` takes the path of a .stan file, not {type(path).__name__}."
            )
        self.name, source = Path(path).name, read_source(path)
        with interpreting(self.name):
            try:
                tree = parse(source)
            except UnparsedError:
                check_types(source)
                raise
            compiled = check_types(source)
            self.blocks = Blocks(source, tree, read_data(data))
            program, terms = self._program(self.blocks)
            compared = program
            if (tight := precise(source, tree)).text != source.text:
                compared, _ = self._program(Blocks(tight, parse(tight), self.blocks.data))
        if (rewritten := comparable(source, tree, terms.empty)).text != source.text:
            compiled = check_types(rewritten)
        self.reference = Reference(self.name, compiled, self.blocks.data)
        tolerance = _LOOSE_TOLERANCE if _APPROXIMATED.search(source.text) else _TOLERANCE
        shared = frozenset(x for x in program.parameters if not self.blocks.types[x].is_structured)
        Comparison(compared, self.reference, self._to_stan, shared).confirm(tolerance)
        generated = self.blocks.declared("generated quantities")
        self._columns = self.reference.columns([name for name, _ in generated])
        self._integers = {name for name, kind in generated if word(parts(kind)[1]) == "int"}
        self.model = Model(replace(program, generate=self._generate if self._columns else None))

    def _program(self, blocks: Blocks) -> tuple[Program, Terms]:
        is_free = {
            name: not parts(node)[2] and not blocks.types[name].is_structured
            for name, node in blocks.declared("parameters")
        }
        layout = Layout(
            Parameter(
                name,
                kind.free_shape,
                elementwise=not kind.is_structured,
                bounded=not (free or "sum_to" in kind.base),
                radial=kind.base == "unit_vector",
            )
            for name, free in is_free.items()
            if prod((kind := blocks.types[name]).free_shape)
        )
        if not layout.size:
            raise ModelError(f"There is nothing to sample: {self.name} has no parameters.")
        names = [name for name, kind in blocks.types.items() if prod(kind.shape)]
        found: list[Terms] = []

        def run(free: Values) -> Evaluation:
            log_jacobians = {}

            def supply(name: str, kind: Type, bounds: dict[str, Any]) -> Any:
                value, log_jacobians[name] = kind.constrain(free[name], bounds)
                return value

            machine = blocks.with_parameters(supply)
            blocks.transform(machine, "transformed parameters")
            values = {
                x: jnp.asarray(read(machine, x).array.reshape(blocks.types[x].shape)) for x in names
            }
            terms = Terms(blocks.source, dict(machine.scope), is_free)
            blocks.run(machine, "model")
            terms.gather(machine.ledger)
            found.append(terms)
            log_jacobians = {name: jnp.asarray(x) for name, x in log_jacobians.items()}
            return Evaluation(values, terms.terms, terms.subjects, log_jacobians, terms.normals)

        # Selecting drops what the abandoned attempts at loops computed.
        traced = trace(run, layout.types, self.name).select(lambda run: run)
        (terms,) = found
        program = Program(
            layout,
            tuple(name for name in names if name not in layout.slices),
            traced,
            self._unconstrain,
            frozenset(terms.likelihood),
            sources=terms.sources,
            unclassified=frozenset(terms.unclassified),
        )
        # Bounds that move with other parameters cut off a mass that moves too.
        proper = frozenset(x for x in terms.proper if program.parameters_behind({x}) == {x})
        return replace(program, proper=proper), terms

    @np.errstate(all="ignore")
    def _unconstrain(self, values: Values) -> Values:
        free = {}

        def supply(name: str, kind: Type, bounds: dict[str, Any]) -> Any:
            value = jnp.asarray(values[name], float)
            free[name] = kind.unconstrain(value, bounds)
            return value

        self.blocks.with_parameters(supply)
        return free

    def _to_stan(self, free: Values, values: Values) -> Any:
        """The coordinates of the `comparable` program, in which matrices go column by column."""
        pieces = []
        for name, _ in self.blocks.declared("parameters"):
            kind = self.blocks.types[name]
            if prod(kind.free_shape):
                x = values[name] if kind.is_structured else free[name]
            else:
                x = kind.only_value
            pieces.append((xp.swapaxes(x, -1, -2) if "rc" in kind.axes else x).reshape(-1))
        return jnp.concatenate(pieces)

    def _generate(self, draws: Arrays, seed: np.random.SeedSequence) -> Arrays:
        def coordinates(values: Values) -> Any:
            free = self._unconstrain(values)
            return self._to_stan(free, self.model.program.values(free) | values)

        parameters = {name: draws[name] for name in self.model.program.parameters}
        points = np.asarray(jit(jax.vmap(jax.vmap(coordinates)))(parameters))
        drawn = self.reference.generate(points, self._columns, seed.generate_state(len(points)))
        is_int = {name for name in self._integers & drawn.keys() if np.isfinite(drawn[name]).all()}
        return {name: x.astype(int) if name in is_int else x for name, x in drawn.items()}


@contextmanager
def interpreting(name: str) -> Iterator[None]:
    try:
        with np.errstate(all="ignore"):
            yield
    except (RecursionError, ModelError) as error:
        if not isinstance(error.__cause__ or error, RecursionError):
            raise
        raise ModelError(
            f"{name}: its calls and expressions are nested too deeply. A recursion must end on a "
            "condition on data, within about 40 calls."
        ) from None
