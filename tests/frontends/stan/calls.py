"""Seeded calls of Stan's library, and their results in coarea and in stanli."""

import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import product
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from coarea.compilation import QUICK
from coarea.frontends.stan.language.source import Source
from coarea.frontends.stan.language.syntax import parse
from coarea.frontends.stan.library.accuracy import FAR_TAIL, log_tails
from coarea.frontends.stan.reference import Reference, StanliError
from coarea.frontends.stan.runtime.lanes import Lanes
from coarea.frontends.stan.runtime.statements import Machine
from coarea.frontends.stan.values import StanError, Value

_BASES = {"i": "int", "x": "real", "v": "vector", "r": "row_vector", "m": "matrix"}
_AXES = {"i": "", "x": "", "v": "r", "r": "c", "m": "rc"}
_EDGES = [-1.0, 0.0, 1.0, 2.0, 0.5, -2.5]
POINTS = 24
REJECTED = None
# Integers that random ones would hardly ever be, by function and variant.
_FITTING = {
    ("binomial_logit_glm_lpmf", 0): lambda y, n, *rest: (y, n + 2, *rest),
    ("block", 0): lambda m, *_: (m, 2, 1, 2, 3),
    ("one_hot_vector", 0): lambda n, k: (3, k),
    ("segment", 0): lambda x, *_: (x, 2, 2),
    ("csr_matrix_times_vector", 0): lambda m, n, w, v, u, b: (2, 3, w, v, [1, 3, 4], b),
    ("to_matrix", 0): lambda x, *rest: (x, *(3, x.size // 3, 0)[: len(rest)]),
    ("to_matrix", 1): lambda x, *rest: (x, *(3, x.size // 3, 1)[: len(rest)]),
    ("to_matrix", 2): lambda x, *rest: (x, *(x.size, 1, 0)[: len(rest)]),
}


def signatures() -> dict[str, list[tuple[str, ...]]]:
    found = {}
    for line in (Path(__file__).parent / "signatures.txt").read_text().splitlines()[2:]:
        names, forms = line.split(": ")
        listed = [
            kinds
            for form in forms.split(", ")
            for kinds in product(*(x.split("|") for x in form.strip("-").split()))
        ]
        found |= dict.fromkeys(names.split(), listed)
    return found


def _matrix(rng, style, shape):
    x = rng.normal(size=(max(shape), max(shape) + 1))
    x /= np.linalg.norm(x, axis=1, keepdims=True)
    stochastic = rng.dirichlet(np.ones(shape[1]), len(x))
    correlation, symmetric = x @ x.T, x[:, 1:] + x[:, 1:].T
    return [correlation, np.linalg.cholesky(correlation), stochastic, x, symmetric][style % 5][
        : shape[0], : shape[1]
    ]


def _reals(rng, kind, shape, point):
    """The first half of the points lie in most domains; the others also on and past their ends."""
    is_tame = point < POINTS // 2
    if kind[0] == "a":
        items = [_reals(rng, kind[1:], shape[1:], point) for _ in range(shape[0])]
        return np.array(items).reshape(shape)
    if kind == "m":
        return _matrix(rng, point if is_tame else rng.integers(5), shape)
    style = rng.integers(1 + (point > 5) if is_tame else 4)
    if style == 0 and shape:
        return np.sort(rng.dirichlet(np.full(shape, 2.0)))
    if style == 3:
        return rng.choice(_EDGES, shape)
    return rng.uniform(*[(0, 1), (0, 5), (-3, 3)][style], shape)


@dataclass
class Call:
    """One signature with fixed sizes and integers, at several points for its reals."""

    name: str
    kinds: tuple[str, ...]
    variant: int
    """0 has sizes of 3 and the integers 1 to 3, and 1 sizes of 2 by 3. Later ones have any."""

    @cached_property
    def points(self) -> list[list[np.ndarray]]:
        rng = np.random.default_rng(zlib.crc32(repr(self).encode()))
        shapes = [self._shape(rng, kind) for kind in self.kinds]
        low, high = (1, 4) if self.variant < 2 else (-1, 4) if self.variant % 2 else (0, 2)
        integers = [rng.integers(low, high, shape) for shape in shapes]
        integers = _FITTING.get((self.name, self.variant), lambda *x: x)(*integers)
        return [
            [
                np.asarray(fixed if kind[-1] == "i" else _reals(rng, kind, shape, point))
                for kind, shape, fixed in zip(self.kinds, shapes, integers, strict=True)
            ]
            for point in range(POINTS if any(x[-1] != "i" for x in self.kinds) else 1)
        ]

    def _shape(self, rng, kind):
        rank = len(axes(kind))
        if self.variant == 1:
            return (2, 2, 3)[3 - rank :]
        return tuple(rng.integers(2, 4, rank).tolist()) if self.variant > 3 else (3,) * rank

    @property
    def text(self) -> str:
        listed = ", ".join(f"a{i}" for i in range(len(self.kinds)))
        if re.search(r"_(l?c?cdf|lp[dm]f)$", self.name):
            listed = listed.replace(",", " |", 1)
        return f"{self.name}({listed})"

    def _evaluate(self, arrays, lanes):
        """The result, and whether each lane is accepted."""
        source, node = _parsed(self.text)
        machine = Machine(source, {})
        for i, (kind, array) in enumerate(zip(self.kinds, arrays, strict=True)):
            machine.define(f"a{i}", Value(array, axes(kind)), lanes)
        with np.errstate(all="ignore"):
            result = machine.evaluate(node, lanes)
        return result, sum(x.term for x in machine.ledger if x.role == "domain") == 0

    @cached_property
    def _result_axes(self):
        for point in self.points:
            with suppress(Exception):
                return self._evaluate([x[None] for x in point], Lanes())[0].axes
        return None

    def is_far_out(self, point):
        """Whether coarea knows that Stan is no reference at this point."""
        values = [Value(x[None], axes(kind)) for kind, x in zip(self.kinds, point, strict=True)]
        with np.errstate(all="ignore"):
            logs = log_tails(self.name, values)
        return bool(logs and (logs.array < FAR_TAIL).any())

    def on_data(self, point):
        try:
            result, is_accepted = self._evaluate([x[None] for x in point], Lanes())
        except (
            StanError,
            ValueError,
            ZeroDivisionError,
        ):  # A statement reports each with its line.
            return REJECTED
        return result.array[0] if np.all(is_accepted) else REJECTED

    def on_parameters(self) -> Iterator[tuple]:
        """The result at each point, and the gradient of its digest. The points are lanes."""
        count = len(self.points)
        arrays = [np.stack(x) for x in zip(*self.points, strict=True)]

        def digests(reals):
            given = [reals.get(i, x[:1]) for i, x in enumerate(arrays)]
            result, is_accepted = self._evaluate(given, Lanes(count))
            result = jnp.broadcast_to(result.array, (count, *result.shape))
            return jax.vmap(digest)(result).sum(), (result, jnp.broadcast_to(is_accepted, count))

        reals = {i: x for i, x in enumerate(arrays) if x.dtype.kind == "f"}
        options = QUICK | {"xla_backend_optimization_level": 0}
        try:
            run = jax.jit(jax.grad(digests, has_aux=True), compiler_options=options)
            slopes, (results, is_accepted) = jax.device_get(run(reals))
        except StanError:
            is_accepted = np.zeros(count, bool)
        for n, accepted in enumerate(is_accepted):
            if accepted:
                yield results[n], self._flat({i: x[n] for i, x in slopes.items()})
            else:
                yield REJECTED, None

    def _flat(self, arrays):
        """In Stan's order of coordinates."""
        turned = (np.swapaxes(x, -1, -2) if "m" in self.kinds[i] else x for i, x in arrays.items())
        return np.concatenate([np.zeros(0), *(x.ravel() for x in turned)])

    def along_domain(self, point, slope):
        """A slope is defined only in the directions that keep the form of a matrix."""
        parts, start = [], 0
        for kind, x in zip(self.kinds, point, strict=True):
            if kind[-1] != "i":
                part, start = slope[start : start + x.size], start + x.size
                if kind == "m" and len(x) == len(x.T):
                    part = part.reshape(x.shape).T
                    if "_cholesky_" in self.name or not np.triu(x, 1).any():
                        part = np.tril(part)
                    elif np.allclose(x, x.T):
                        part = part + part.T
                    if self.name == "lkj_corr_lpdf":
                        part = np.tril(part, -1)
                parts.append(part.ravel())
        return np.concatenate(parts)

    def stan(self, block: str) -> Iterator[tuple]:
        """stanli's digest at each point, with the call in this block; in the model, its slope."""
        is_free = [kind[-1] != "i" and block != "transformed data" for kind in self.kinds]
        declared = ["", ""]
        for i, (kind, x) in enumerate(zip(self.kinds, self.points[0], strict=True)):
            declared[is_free[i]] += f"{_declaration(kind, x.shape)} a{i}; "
        call, parameters = f"digest({self.text})", f"parameters {{ {declared[1]} real u; }}"
        body = {
            "model": f"{parameters} model {{ target += u * {call}; }}",
            "generated quantities": f"{parameters} generated quantities {{ real y = {call}; }}",
            "transformed data": f"transformed data {{ real t = {call}; }} {parameters} "
            "generated quantities { real y = t; }",
        }[block]
        digests = _digests(self._result_axes)
        source = Source((f"{digests} data {{ {declared[0]} }} {body}",), ("call:1",))
        tree, reference = parse(source), None
        for point in self.points:
            data = {f"a{i}": x for i, x in enumerate(point) if not is_free[i]}
            free = np.append(self._flat({i: x for i, x in enumerate(point) if is_free[i]}), 1.0)
            try:
                if reference is None:
                    reference = Reference.of(source, tree, data, ["y"] * (block != "model"))
                elif block == "transformed data":
                    reference = replace(reference, data=data)
                yield _stans(reference, block, free)
            except StanliError as error:
                yield np.nan, str(error)


@cache
def _parsed(text):
    source = Source((text,), ("call:1",))
    return source, parse(source, "expression")


def _stans(reference, block, free):
    if block == "model":
        value, slope = reference.log_density(free)
        return value, slope[:-1]
    row = reference.generate(free[None, None], reference.columns(["y"]), np.zeros(1, int))
    return row["y"].item(), None


def axes(kind: str) -> str:
    return kind[:-1] + _AXES[kind[-1]]


def _declaration(kind, shape):
    outer, inner = list(shape[: len(kind) - 1]), list(shape[len(kind) - 1 :])
    return f"{f'array{outer} ' * bool(outer)}{_BASES[kind[-1]]}{inner or ''}"


@np.errstate(invalid="ignore")
def digest(x):
    """One number that depends on every element, on its place, and on the sizes."""
    for rank in range(1, x.ndim + 1):
        x = x.shape[-1] + (x * (2 + np.sin(rank * np.arange(1, x.shape[-1] + 1)))).sum(-1)
    return 1.0 * x


def _digests(axes):
    """The same in Stan, for results with these axes; for most results if they are unknown."""
    definitions = ["real digest(real x) { return x; }"]
    for outer, kind in product(range(6), "xvrm"):
        own = "a" * outer + _AXES[kind]
        if (rank := len(own)) and (axes is None or axes.endswith(own)):
            size = "size(x)" if outer or kind != "m" else "rows(x)"
            array = f"array[{',' * (outer - 1)}] " * bool(outer)
            definitions.append(
                f"real digest({array}{_BASES[kind]} x) {{"
                f"real y = {size}; for (j in 1:{size}) y += (2 + sin({rank} * j)) * digest(x[j]);"
                "return y; }"
            )
    return f"functions {{ {' '.join(definitions)} }}"
