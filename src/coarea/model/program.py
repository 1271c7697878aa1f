"""A model in the form that every front end produces."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from coarea.model.traced import Traced

Values = dict[str, Array]
Arrays = dict[str, np.ndarray]


class Evaluation(NamedTuple):
    """One run of a model, as a function of its unconstrained coordinates."""

    values: Values
    """Parameters on their declared scale, and derived quantities."""
    terms: Values
    """The log density of each statement, element by element."""
    subjects: Values
    """The left side of each statement that does not declare a parameter."""
    log_jacobians: Values
    """Of each parameter's bijector."""
    normals: dict[str, tuple[Array, Array]] = {}  # noqa: RUF012
    """The residual and the scale, of one shape, of each term that is a normal log density."""


class Parameter(NamedTuple):
    name: str
    free_shape: tuple[int, ...]
    """The shape of its unconstrained coordinates."""
    elementwise: bool
    """Whether its bijector maps each coordinate to one element."""
    bounded: bool
    radial: bool = False
    """Whether its value is only the direction of its coordinates, along their last axis."""
    part: tuple[tuple[int, ...], tuple[int, ...]] | None = None
    """If it is flat and stands for some elements of an array: that one's shape, and which."""
    slack_of: str = ""
    """The name of the bound whose slack it is."""

    def label(self, index: int | np.integer) -> str:
        """The name of the parameter, or of its element, that one of its coordinates stands for."""
        if self.part:
            return element_label(self.slack_of or self.name, self.part[0], self.part[1][index])
        return element_label(self.name, self.free_shape if self.elementwise else (), index)


@jax.tree_util.register_static
class Layout(tuple[Parameter, ...]):
    """Where each parameter lies in the flat vector of unconstrained coordinates."""

    @property
    def slices(self) -> dict[str, slice]:
        ends = np.cumsum([0, *(prod(parameter.free_shape) for parameter in self)]).tolist()
        return {parameter.name: slice(*ends[i : i + 2]) for i, parameter in enumerate(self)}

    @property
    def size(self) -> int:
        return sum(prod(parameter.free_shape) for parameter in self)

    @property
    def types(self) -> dict[str, jax.ShapeDtypeStruct]:
        return {p.name: jax.ShapeDtypeStruct(p.free_shape, np.float64) for p in self}

    def unravel(self, flat: Any) -> Values:
        # The transpose of a split is one concatenation, where each slice would pad and add.
        split: Any = np.split if isinstance(flat, np.ndarray) else jnp.split
        parts = split(flat, [where.stop for where in self.slices.values()][:-1])
        return {p.name: part.reshape(p.free_shape) for p, part in zip(self, parts, strict=True)}

    @property
    def bounded(self) -> np.ndarray:
        return self.per_coordinate([parameter.bounded for parameter in self])

    def size_of(self, names: set[str]) -> int:
        return Layout(parameter for parameter in self if parameter.name in names).size

    def per_coordinate(self, by_parameter: list[Any]) -> np.ndarray:
        return np.repeat(by_parameter, [prod(parameter.free_shape) for parameter in self])

    def ravel(self, free: Values) -> Array:
        return jnp.concatenate([jnp.ravel(free[parameter.name]) for parameter in self])

    def label(self, coordinate: int | np.integer) -> str:
        for parameter, where in zip(self, self.slices.values(), strict=True):
            if coordinate < where.stop:
                return parameter.label(coordinate - where.start)
        raise IndexError(coordinate)


@dataclass(frozen=True, eq=False)
class Program:
    layout: Layout
    derived: tuple[str, ...]
    run: Traced
    """Maps unconstrained coordinates, by parameter, to an `Evaluation`."""
    unconstrain: Callable[[Values], Values]
    """Maps the parameters on their declared scale to their unconstrained coordinates."""
    likelihood: frozenset[str]
    """The terms that are statements on data; all others are prior."""
    dims: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    proper: frozenset[str] = frozenset()
    """The parameters that are declared with a distribution, even if a uniform one.

    The term of that name integrates to a constant over the parameter, whatever the others are.
    """
    coords: Mapping[str, np.ndarray] = field(default_factory=dict)
    """The labels along the dimensions that have any."""
    sources: Mapping[str, str] = field(default_factory=dict)
    """Where each term is written, as "model.stan:12"."""
    unclassified: frozenset[str] = frozenset()
    """The terms that may be prior or likelihood."""
    generate: Callable[[Arrays, np.random.SeedSequence], Arrays] | None = None
    """Maps the draws of all parameters, (chains, draws, ...), to more variables for the trace."""
    data: Mapping[str, np.ndarray] = field(default_factory=dict)
    """Named inputs, for the trace's `constant_data`."""
    verify: Callable[[Arrays], list[str]] | None = None
    """Maps the draws of all parameters, (chains, draws, ...), to warnings about the translation."""

    @property
    def parameters(self) -> tuple[str, ...]:
        return tuple(parameter.name for parameter in self.layout)

    @property
    def names(self) -> tuple[str, ...]:
        return self.parameters + self.derived

    @property
    def statements(self) -> list[str]:
        """The terms whose left side is a derived quantity, and not data."""
        return [name for name in self.run.types.subjects if name not in self.likelihood]

    @cached_property
    def values(self) -> Traced:
        return self.run.select(lambda run: run.values)

    @cached_property
    def observed(self) -> dict[str, np.ndarray]:
        data = self.run.select(
            lambda run: {name: x for name, x in run.subjects.items() if name in self.likelihood}
        )
        origin = self.layout.unravel(np.zeros(self.layout.size))
        return {name: np.array(value) for name, value in data(origin).items()}

    def hidden_data(self) -> list[str]:
        """Where terms that count as prior look like a likelihood, as one on residuals does.

        They read an array of data, and have or sum more elements than they have parameters.
        """
        found, types = [], self.run.types
        for name in sorted(types.terms.keys() - self.likelihood - set(self.parameters)):
            stated = self.run.select(lambda run, name=name: (run.terms | run.subjects)[name])  # type: ignore[misc]
            count = self.layout.size_of(stated.reads())
            term = self.run.select(lambda run, name=name: run.terms[name])  # type: ignore[misc]
            # What is called the prior, and holds all its terms, is taken at its word.
            if name != "log_prior" and term.summands > count > 0 and stated.reads_data:
                found.append(self.sources.get(name, repr(name)))
        return found

    def parameters_behind(self, names: set[str]) -> set[str]:
        """The parameters that these quantities may depend on."""
        return self.run.select(lambda run: [run.values[name] for name in sorted(names)]).reads()


def likelihood_name(term: str) -> str:
    """Under which a term is kept among the values, for the trace's `log_likelihood`."""
    return f"log likelihood of {term}"


def element_label(name: str, shape: tuple[int, ...], index: int | np.integer) -> str:
    if not shape:
        return name
    return f"{name}[{', '.join(str(i) for i in np.unravel_index(index, shape))}]"
