"""Where the draws that a user keeps are stored."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from jax import Array

from coarea.errors import ModelError
from coarea.mcmc.chain import STATS
from coarea.model.program import Program, Values
from coarea.model.quantity import unknown_name
from coarea.reduction.target import ReducedTarget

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
    ) -> None:
        types, names = program.values.types, _names(program, var_names)
        self.thin, shape = thin, (chains, iterations // thin)
        self.iterations = thin * shape[1]
        width = sum(types[name].size for name in names) + 2 * len(STATS)
        if (needed := 8 * chains * shape[1] * width) > memory():
            raise ModelError(
                f"{chains:,} × {shape[1]:,} draws take {needed / 1e9:,.1f} GB, and this machine "
                f"has {memory() / 1e9:,.1f} GB. Ask for fewer chains or draws, keep only some "
                "draws with `thin`, or only some variables with `var_names`."
            )
        self.values = {x: np.empty((*shape, *types[x].shape), types[x].dtype) for x in names}
        self.residuals, self.stats = np.empty(shape), np.zeros((*shape, len(STATS)))

    @property
    def wanted(self) -> dict[str, None]:
        """The names, as a pytree."""
        return dict.fromkeys(self.values)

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
        ours[:, places] = stats[:, kept]
        ours[:, touched, _OUTCOME] = worst
        return kept, places

    def store(self, where: Any, values: Values, residuals: Any) -> None:
        self.residuals[where] = residuals
        for name, array in self.values.items():
            array[where] = values[name]


def record(context: tuple[ReducedTarget, dict[str, None]], position: Array) -> tuple[Values, Array]:
    target, wanted = context
    values, residual = target.record(position)
    return {name: values[name] for name in wanted}, residual


def memory() -> float:
    if not hasattr(os, "sysconf"):
        return float("inf")
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def _names(program: Program, var_names: str | Sequence[str] | None) -> list[str]:
    if var_names is None:
        return list(program.names)
    is_several = isinstance(var_names, Iterable) and not isinstance(var_names, str)
    names = list(var_names) if is_several else [var_names]
    for name in names:
        if not isinstance(name, str) or name not in program.names:
            raise unknown_name(name, program.names)
    if not names:
        raise ModelError("`var_names` is empty: name at least one variable, or leave it out.")
    return [name for name in program.names if name in names]
