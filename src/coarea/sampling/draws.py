"""Where the draws that a user keeps are stored."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from jax import Array

from coarea.errors import CoareaError, ModelError
from coarea.mcmc.chain import STATS
from coarea.model.program import Arrays, Evaluation, Program, Values, likelihood_name
from coarea.model.quantity import unknown_name
from coarea.model.traced import Traced
from coarea.target.target import ReducedTarget

_OUTCOME = STATS.index("outcome")


class Draws:
    """Arrays whose first two axes are the chain and the draw."""

    def __init__(
        self,
        program: Program,
        chains: int,
        iterations: int,
        thin: int = 1,
        var_names: str | Sequence[str] | None = None,
        *,
        generate: bool = False,
        log_likelihood: bool = False,
        watched: Iterable[str] = (),
    ) -> None:
        """`generate` asks for what the program generates, and `log_likelihood` for its terms.

        What is `watched` is stored even if it is not shown.
        """
        self.var_names = _names(program, var_names, generate)
        """What the trace shows; None for all."""
        is_shown = self.var_names is None or not set(self.var_names) <= set(program.names)
        self.generates = generate and program.generate is not None and is_shown
        needed_names = {*(self.var_names or program.names), *program.parameters * self.generates}
        needed_names.update(watched)
        types = {x: program.values.types[x] for x in program.names if x in needed_names}
        terms = {x: program.run.types.terms[x] for x in sorted(program.likelihood) * log_likelihood}
        self.thin, shape = thin, (chains, iterations // thin)
        self.iterations = thin * shape[1]
        width = sum(x.size for x in (*types.values(), *terms.values())) + 2 * len(STATS)
        if (needed := 8 * chains * shape[1] * width) > memory():
            raise ModelError(
                f"{chains:,} × {shape[1]:,} draws take {needed / 1e9:,.1f} GB, and this machine "
                f"has {memory() / 1e9:,.1f} GB. Ask for fewer chains or draws, keep only some "
                "draws with `thin`, or only some variables with `var_names`."
            )
        self.values, self.log_likelihood = (
            {name: np.empty((*shape, *x.shape), x.dtype) for name, x in group.items()}
            for group in (types, terms)
        )
        self.residuals, self.stats = np.empty(shape), np.zeros((*shape, len(STATS)))
        self.generated: Arrays = {}
        self.components: np.ndarray | None = None
        """The component of each draw, if there are several."""
        self.done = np.zeros(chains, int)
        """How many iterations of each chain are stored."""
        self.attrs: dict[str, Any] = {}
        """How they were drawn."""

    @property
    def is_full(self) -> bool:
        return bool(self.done.min() >= self.iterations)

    @property
    def arrays(self) -> list[np.ndarray]:
        return [self.stats, self.residuals, *self.recorded.values()]

    @property
    def recorded(self) -> Arrays:
        """By the names that `recording` gives them."""
        return self.values | {likelihood_name(name): x for name, x in self.log_likelihood.items()}

    def recording(self, program: Program) -> Traced:
        """The function of a reduced program's coordinates that gives what is `recorded`."""

        def wanted(run: Evaluation) -> Values:
            values = run.values | {likelihood_name(name): x for name, x in run.terms.items()}
            return {name: values[name] for name in self.recorded}

        return program.run.select(wanted)

    def note(self, chains: Any, done: int, stats: np.ndarray) -> tuple[slice, slice]:
        """Take the statistics, (chains, iterations, STATS), of the iterations after `done`.

        Returns which of these are kept, and as which draws.
        """
        thin, count, ours = self.thin, stats.shape[1], self.stats[chains]
        kept = slice(-(done + 1) % thin, None, thin)
        places = slice(done // thin, (done + count) // thin)
        # A draw answers for the iterations dropped before it, so that no divergence is hidden.
        firsts = np.union1d([0], np.arange(-done % thin, count, thin))
        touched = slice(done // thin, done // thin + len(firsts))
        worst = np.maximum.reduceat(stats[..., _OUTCOME], firsts, axis=1)
        worst = np.maximum(worst, ours[:, touched, _OUTCOME])
        # A checkpoint may read meanwhile, so no outcome is ever lowered.
        rows = stats[:, kept].copy()
        rows[..., _OUTCOME] = worst[:, : rows.shape[1]]
        ours[:, places] = rows
        ours[:, touched, _OUTCOME] = worst
        return kept, places

    def pending(self, done: np.ndarray) -> np.ndarray:
        """The worst outcome so far on the way to each chain's next draw."""
        return self.stats[self._next(done)] * (done % self.thin > 0)

    def resume(self, done: np.ndarray, pending: np.ndarray) -> None:
        """Go on after so many iterations of each chain, which may be more than are wanted."""
        is_midway, where = (done % self.thin > 0) & (done < self.iterations), self._next(done)
        self.stats[where] = np.where(is_midway, pending, self.stats[where])
        self.done[:] = np.minimum(done, self.iterations)

    def _next(self, done: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
        return np.arange(len(done)), np.minimum(done, self.iterations - 1) // self.thin, _OUTCOME

    def store(self, where: Any, values: Values, residuals: Any) -> None:
        self.residuals[where] = residuals
        for name, array in self.recorded.items():
            array[where] = values[name]


def record(context: tuple[ReducedTarget, Traced], position: Array) -> tuple[Values, Array]:
    """What is kept of a draw, and its largest residual."""
    target, recording = context
    free = target.density.layout.unravel(target.coordinates(position))
    return recording(free), target.largest_residual(position)


def memory() -> float:
    if not hasattr(os, "sysconf"):
        return float("inf")
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def _names(
    program: Program, var_names: str | Sequence[str] | None, generate: bool
) -> list[str] | None:
    if var_names is None:
        return None
    is_several = isinstance(var_names, Iterable) and not isinstance(var_names, str)
    names: list[Any] = list(var_names) if is_several else [var_names]
    if not names:
        raise ModelError("`var_names` is empty: name at least one variable, or leave it out.")
    known = list(program.names)
    if generate and program.generate and not all(name in known for name in names):
        origin = program.values(program.layout.unravel(np.zeros(program.layout.size)))
        draw = {name: np.asarray(origin[name])[None, None] for name in program.parameters}
        try:
            known += program.generate(draw, np.random.SeedSequence(0))
        except CoareaError:  # This point is arbitrary, so the names must wait for real draws.
            known += names
    for name in names:
        if not isinstance(name, str) or name not in known:
            raise unknown_name(name, known)
    return names
