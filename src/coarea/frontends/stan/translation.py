"""A Stan program with its data, as a `Model`."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from math import prod
from pathlib import Path
from typing import Any, NamedTuple
from warnings import warn

import jax
import jax.numpy as jnp
import numpy as np

from coarea.compilation import jit
from coarea.errors import ModelError
from coarea.frontends.logarithms import with_exact_links
from coarea.frontends.stan.agreement import Comparison
from coarea.frontends.stan.blocks import Blocks, read
from coarea.frontends.stan.data import Data, read_data
from coarea.frontends.stan.generation import Generator
from coarea.frontends.stan.language.source import read_source
from coarea.frontends.stan.language.syntax import UnparsedError, parse, parts, word
from coarea.frontends.stan.reference import Reference, StanliError, check_types
from coarea.frontends.stan.rewriting import precise
from coarea.frontends.stan.terms import LEAST_TAIL, Terms
from coarea.frontends.stan.types import Type
from coarea.frontends.stan.values import Function, xp
from coarea.model.program import Arrays, Evaluation, Layout, Parameter, Program, Values
from coarea.model.ranges import always_true
from coarea.model.traced import trace
from coarea.public import Model

_TOLERANCE = 1e-6
# Stan only approximates the slopes of solvers and of distribution functions.
_APPROXIMATED = re.compile(r"ode_|_ode|cdf|probit|skew_normal|exp_mod|gamma_[pq]|\bT\s*\[")
_LOOSE_TOLERANCE = 1e-3
_VERIFIED = 12
"""How many of the final draws are compared with Stan's, spread evenly over the chains."""


class _Traced(NamedTuple):
    """One run of a program, with each term that needs the domain of a function in both forms."""

    bare: Evaluation
    terms: Values
    normals: dict[str, tuple[Any, Any]]
    accepts: Values
    least_tail: Any

    def guarded(self, proved: set[str], dropped: set[str]) -> Evaluation:
        """Testing all domains but the `proved` ones, and without the `dropped` terms."""
        terms = self.bare.terms | {x: y for x, y in self.terms.items() if x not in proved}
        normals = self.bare.normals | {x: y for x, y in self.normals.items() if x not in proved}
        terms = {name: term for name, term in terms.items() if name not in dropped}
        return self.bare._replace(terms=terms, normals=normals)

    def literal(self) -> Evaluation:
        values = self.bare.values | {LEAST_TAIL: self.least_tail}
        return self.guarded(set(), set())._replace(values=values)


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
            check_types(source)
            self.blocks = Blocks(source, tree, read_data(data))
            program, literal, terms = self._program(self.blocks)
            if (tight := precise(source, tree)).text != source.text:
                _, literal, _ = self._program(Blocks(tight, parse(tight), self.blocks.data))
        reference = partial(Reference.of, source, tree, self.blocks.data, empty=terms.empty)
        verify, generate = self._compare(literal, reference), self._prepare_generation(reference)
        self.model = Model(replace(program, verify=verify, generate=generate))

    def _compare(self, literal: Program, reference: Callable[..., Reference]) -> Function | None:
        """Confirm as much of the program as stanli runs, and return the like check for draws."""
        failure, outputs = None, literal.derived
        try:
            try:
                self.reference = reference(outputs, "generated quantities")
            except StanliError as error:
                failure, outputs = error, ()
                self.reference = reference(outputs, "generated quantities")
        except StanliError as error:
            warn(f"{error} So coarea has not compared its translation with Stan's.", stacklevel=4)
            return None
        if failure:
            warn(f"{failure} So coarea has compared only the density with Stan's.", stacklevel=4)
        is_loose = _APPROXIMATED.search(self.blocks.source.text)
        self._comparison = Comparison(
            replace(literal, derived=outputs),
            self.reference,
            self._to_stan,
            frozenset(x for x in literal.parameters if not self.blocks.types[x].is_structured),
            _LOOSE_TOLERANCE if is_loose else _TOLERANCE,
        )
        self._comparison.confirm()
        return self._verify

    def _prepare_generation(self, reference: Callable[..., Reference]) -> Function | None:
        generated = self.blocks.declared("generated quantities")
        if not (names := [name for name, _ in generated]):
            return None
        integers = {name for name, kind in generated if word(parts(kind)[1]) == "int"}
        try:
            self._generator = Generator(reference(names, "model"), names, integers)
        except StanliError as error:
            warn(f"{error} So its generated quantities are left out.", stacklevel=4)
            return None
        return self._generate if self._generator.columns else None

    def _program(self, blocks: Blocks) -> tuple[Program, Program, Terms]:
        """The program to sample, and one that rounds as Stan does, to compare with Stan's."""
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

        def run(free: Values) -> _Traced:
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
            bare = Evaluation(values, terms.terms, terms.subjects, log_jacobians, terms.normals)
            return _Traced(bare, *terms.guarded(), terms.accepts, jnp.asarray(terms.least_tail))

        # Selecting also drops what the abandoned attempts at loops computed.
        traced = trace(run, layout.types, self.name)
        (terms,) = found
        proved = always_true(traced.select(lambda x: x.accepts))
        sampled = traced.select(lambda x: x.guarded(proved, proved & terms.placeholders))
        program = Program(
            layout,
            tuple(name for name in names if name not in layout.slices),
            trace(partial(with_exact_links, sampled), layout.types, self.name).select(lambda x: x),
            self._unconstrain,
            frozenset(terms.likelihood),
            sources=terms.sources,
            unclassified=frozenset(terms.unclassified),
        )
        literal = replace(program, run=traced.select(_Traced.literal))
        # Bounds that move with other parameters cut off a mass that moves too.
        proper = frozenset(x for x in terms.proper if program.parameters_behind({x}) == {x})
        sources = {
            name: terms.sources[name] for name in terms.sources if name in sampled.types.terms
        }
        return replace(program, proper=proper, sources=sources), literal, terms

    @np.errstate(all="ignore")
    def _unconstrain(self, values: Mapping[str, Any], on_data: bool = False) -> Values:
        free = {}

        def supply(name: str, kind: Type, bounds: dict[str, Any]) -> Any:
            value = values[name] if on_data else jnp.asarray(values[name], float)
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

    def _verify(self, draws: Arrays) -> list[str]:
        layout, points = self.model.program.layout, []
        chains, length = draws[layout[0].name].shape[:2]
        for number in np.linspace(
            0, chains * length - 1, min(_VERIFIED, chains * length), dtype=int
        ):
            values = {p.name: np.asarray(draws[p.name][divmod(number, length)]) for p in layout}
            with suppress(ModelError):  # Bounds that depend on other parameters may have crossed.
                free = self._unconstrain(values, on_data=True)
                points.append(np.concatenate([np.ravel(free[p.name]) for p in layout]))
        return self._comparison.verify(points)

    def _generate(self, draws: Arrays, seed: np.random.SeedSequence) -> Arrays:
        def coordinates(values: Values) -> Any:
            free = self._unconstrain(values)
            return self._to_stan(free, self.model.program.values(free) | values)

        parameters = {name: draws[name] for name in self.model.program.parameters}
        points = np.asarray(jit(jax.vmap(jax.vmap(coordinates)))(parameters))
        return self._generator(points, seed)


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
