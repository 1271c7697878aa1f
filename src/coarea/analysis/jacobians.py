"""Find the changes of variables among a model's statements, and judge their Jacobian terms.

Parameters with no prior of their own get one from the statements on them. If those statements
map them one to one, alone or together, the stated laws hold only with the term log abs det J.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, combinations
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.sparse.csgraph import connected_components

from coarea.compilation import Rowwise
from coarea.geometry.rank import involved_columns
from coarea.model.program import Layout, Program
from coarea.model.traced import Traced, trace
from coarea.planning.probe import Probe

Verdict = Literal["constant", "missing", "right", "wrong", "prior"]
"""Of the term. With "prior", other terms give the inputs a prior, so none is due."""

# What the Stan front end calls an increment that holds no density.
_INCREMENT = re.compile(r"(target|jacobian) \(line")
# A term such as "theta[1]" or "to_vector(z)" is a prior on that parameter, or on a part of it.
_OWNER = re.compile(r"(?:to_\w+\()?(\w+)(?:[\[)]| \(line)")
_MAX_OPTIONAL = 8


@dataclass(frozen=True)
class Change:
    members: tuple[int, ...]
    """The positions of its maps."""
    inputs: tuple[str, ...]
    """The parameters that have no other prior."""
    n_inputs: int
    """How many numbers the maps depend on, with a prior or without."""
    verdict: Verdict
    terms: tuple[str, ...]
    """Those that are, or should be, its Jacobian."""
    error_sd: float
    """Of log abs det J less those terms, over dispersed points."""


class Changes:
    def __init__(self, program: Program, probe: Probe, points: np.ndarray) -> None:
        self._program, self._probe, self._points = program, probe, points[:16]
        layout, types = program.layout, program.run.types
        others = types.terms.keys() - program.likelihood - types.subjects.keys()
        owners = {name: _OWNER.match(name) for name in others}
        own = {x: found[1] for x, found in owners.items() if found and found[1] in layout.slices}
        own |= {name: name for name in others if name in layout.slices}
        self._candidates = sorted(others - own.keys())

        def measure(point: Array) -> Any:
            def own_terms(point: Array) -> Array:
                terms = program.run(layout.unravel(point)).terms
                return sum((terms[x].sum() for x in sorted(own) if x != own[x]), jnp.zeros(()))

            run = program.run(layout.unravel(point))
            sums = {name: run.terms[name].sum() for name in sorted(others)}
            return sums, _by_coordinate(layout, run.log_jacobians), jax.grad(own_terms)(point)

        traced = trace(measure, np.zeros(layout.size), "the model").select(lambda x: x)
        self._measure = Rowwise(Traced.__call__, traced, layout.size, 2 * layout.size, 16)
        sums, _, gradients = self._measure(self._points)
        slopes = np.nan_to_num(gradients).any(axis=0)
        in_part = layout.per_coordinate([x.name in own.values() for x in layout]) & slopes
        whole = {x for x in own if x == own[x] and np.ptp(sums[x]) != 0} | program.proper
        self._is_bare = ~(in_part | layout.per_coordinate([x.name in whole for x in layout]))

    def find(
        self,
        rows: Sequence[np.ndarray],
        are_statements: Sequence[bool],
        is_injective: Callable[[np.ndarray, np.ndarray], bool],
    ) -> Iterator[Change]:
        """`rows` are those of each map. Only statements can form a change of variables together."""
        linearise = self._probe.linearise
        involved = np.array([involved_columns(linearise(x)(self._points)[1]) for x in rows])
        bare = involved & self._is_bare
        count, labels = connected_components(bare.astype(float) @ bare.T, directed=False)
        groups: list[tuple[list[int], np.ndarray, Any, Any]] = []
        for members in (np.flatnonzero(labels == label).tolist() for label in range(count)):
            joint = np.concatenate([rows[member] for member in members])
            columns, varied = bare[members].max(axis=0), involved[members].max(axis=0)
            is_alone = len(members) == 1 and (columns == varied).all()
            is_stated = all(are_statements[member] for member in members)
            is_square = (is_alone or is_stated) and len(joint) == columns.sum()
            if is_square and is_injective(joint, columns):
                groups.append((members, joint, columns, varied))
        # One term may hold the Jacobians of several, which share an input that has a prior.
        together = None
        if len(groups) > 1:
            _, joints, *masks = zip(*groups, strict=True)
            columns, varied = np.array(masks).max(axis=1)
            together = self._judge(np.concatenate(joints), columns, varied)
        for members, joint, columns, varied in groups:
            verdict = self._judge(joint, columns, varied)
            if together and together[0] == "right" and verdict[0] != "constant":
                verdict = verdict if verdict[0] == "right" else together
            yield Change(tuple(members), self._names(columns), int(varied.sum()), *verdict)

    def _judge(
        self, rows: np.ndarray, columns: np.ndarray, varied: np.ndarray
    ) -> tuple[Verdict, tuple[str, ...], float]:
        """Vary the inputs alone, and watch the terms that could be their Jacobian."""
        points = np.where(varied, self._points, self._points[0])
        sums, log_slopes, _ = self._measure(points)
        jacobians = self._probe.linearise(rows)(points)[1][:, :, columns]
        due = np.linalg.slogdet(jacobians)[1] - log_slopes[:, columns].sum(axis=1)
        is_usable = np.isfinite([due, *(sums[x] for x in self._candidates)]).all(axis=0)
        if is_usable.sum() < 3:
            return "prior", (), np.nan
        due, sums = due[is_usable], {name: x[is_usable] for name, x in sums.items()}
        moving = [name for name in self._candidates if np.ptp(sums[name]) > 1e-9]
        inputs, unclassified = set(self._names(columns)), self._program.unclassified
        # A term on the data may be likelihood, and one on the other inputs may be their prior.
        required = [x for x in moving if x not in unclassified and self._reads(x) & inputs]
        optional = [x for x in moving if x not in required][:_MAX_OPTIONAL]

        def error(terms: Sequence[str]) -> float:
            return float(np.std(due - sum(sums[name] for name in terms)))

        subsets = (combinations(optional, size) for size in range(len(optional) + 1))
        for terms in ((*required, *some) for some in chain.from_iterable(subsets)):
            if error(terms) < 1e-6 * (1 + np.std(due)):
                return "right" if terms else "constant", terms, 0.0
        if not all(map(_INCREMENT.match, required)):
            return "prior", (), np.nan
        written = required or [x for x in optional if x.startswith("jacobian (")]
        return "wrong" if written else "missing", tuple(written), error(written)

    def _reads(self, term: str) -> set[str]:
        return self._program.run.select(lambda run: run.terms[term]).reads()

    def _names(self, columns: np.ndarray) -> tuple[str, ...]:
        slices = self._program.layout.slices
        return tuple(name for name, where in slices.items() if columns[where].any())


def _by_coordinate(layout: Layout, log_jacobians: dict[str, Array]) -> Array:
    """A bijector that is not elementwise shares its log Jacobian among its coordinates."""
    shares = {}
    for parameter in layout:
        given, shape = jnp.asarray(log_jacobians[parameter.name]), parameter.free_shape
        is_each = parameter.elementwise and given.shape == shape
        shares[parameter.name] = given if is_each else jnp.full(shape, given.sum() / np.prod(shape))
    return layout.ravel(shares)
