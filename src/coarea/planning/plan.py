"""All that is decided before warm-up."""

from dataclasses import dataclass, field
from textwrap import wrap
from typing import Any

import numpy as np

from coarea.errors import ModelError
from coarea.mcmc.adaptation import Phase
from coarea.mcmc.chain import Settings
from coarea.mcmc.moves import Moves
from coarea.model.constraint import Constraint
from coarea.model.problem import Problem
from coarea.planning.census import NEGLIGIBLE, Census
from coarea.planning.components import Component, far_apart
from coarea.planning.lifting import Method
from coarea.planning.pilots import HALVINGS_AT_CORNERS
from coarea.planning.reduction import Reduction

# A printed plan lists this many components.
_SHOWN = 8
# The energy jumps at a corner, however short the step. A usual aim would shrink it without end.
_ACCEPT_AT_CORNERS = 0.65
_MOVES = {
    "symmetries": "changes of sign and swaps",
    "jumps": "jumps between charts",
    "loosening": "loosening the target",
}


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """How a model will be sampled. `prepare` makes one, and `sample` runs it.

    Printed, it says how each constraint is treated and why, and what the search found.
    """

    model: Problem
    reduction: Reduction
    method: Method = "auto"
    init: np.ndarray | None = None
    moves: Moves = field(default_factory=Moves)
    census: Census | None = None
    """None if there was no search."""
    is_weighted: bool = True
    """Whether chains were seen to cross between all the components that were found."""
    has_corners: bool = False
    gradients: int = 0
    """That the search took."""
    warnings: tuple[str, ...] = ()
    is_log_concave: bool = False
    """Whether it is a flat or normal density on a polytope, which needs no search."""

    @property
    def components(self) -> list[Component]:
        return self.census.components if self.census else []

    @property
    def lifted(self) -> list[str]:
        target = self.reduction.target
        pairs = zip(target.density.constraints, target.lifted, strict=True)
        return [constraint.name for constraint, is_lifted in pairs if is_lifted]

    def settings(self, usual: Settings) -> Settings:
        """The usual ones, with what the pilots have learnt."""
        logs = [np.log(x.positions.std(axis=0) + 1e-3 * x.metric.scale) for x in self.components]
        # A metric that fits one of several unlike components would take ten times the steps in
        # another. With the moves on while it is fitted, it serves them all.
        if self.moves.names and len(logs) > 1 and np.ptp(logs, axis=0).max() > np.log(10):
            usual = usual._replace(moves_from=Phase.METRIC.value)
        if self.reduction.target.walls is not None:
            # One trajectory costs little more than storing its draw, and leaves it correlated.
            return usual._replace(repeats=2)
        # Corners end many trajectories, and heavy tails take many. So a draw gets several, or
        # fewer if moves help it on.
        target, repeats = self.reduction.target, 2 if self.moves.names else 3
        if not self.has_corners:
            return usual._replace(repeats=repeats if target.is_stretched.any() else 1)
        usual = usual._replace(max_halvings=HALVINGS_AT_CORNERS, repeats=repeats)
        if target.is_flat:  # What the pilots met is a wall, with no jump in the energy.
            return usual
        return usual._replace(target_accept=_ACCEPT_AT_CORNERS, repeats=2 * repeats)

    def starts(self, chains: int) -> tuple[np.ndarray, list[Component | None], np.ndarray]:
        """Each chain's position, the component whose tuning it takes, and whether it was moved.

        Chains that share a start are neighbours, which the diagnostics rely on.
        """
        starts, census = self.reduction.starts, self.census
        if (
            self.init is not None
            and np.ptp(np.nan_to_num(self.init), axis=0).any()
            and chains != len(self.init)
        ):
            raise ModelError(f"`init` has {len(self.init)} entries for {chains} chains.")
        count = starts.n_given or min(chains, len(starts.points))
        picks = np.arange(chains) * count // chains
        given = self.reduction.positions(starts.points[:count])[picks]
        if census is None:
            return given, [None] * chains, np.zeros(chains, bool)
        positions, owners = self._from_pilots(census, chains)
        if not starts.n_given:
            return positions, [census.components[x] for x in owners], np.zeros(chains, bool)
        moved = np.isin(picks, np.flatnonzero(census.labels[:count] == NEGLIGIBLE))
        tunings = [census.components[x] if y else None for x, y in zip(owners, moved, strict=True)]
        return np.where(moved[:, None], positions, given), tunings, moved

    def _from_pilots(self, census: Census, chains: int) -> tuple[np.ndarray, np.ndarray]:
        """Without moves, chains start in all components, so that R-hat sees them disagree."""
        logs = np.array([x.log_mass for x in census.components])[
            : None if self.is_weighted else chains
        ]
        weights = np.cumsum(np.exp((logs - logs[0]) * self.is_weighted))
        owners = np.searchsorted(weights / weights[-1], (np.arange(chains) + 0.5) / chains)
        positions = []
        for index, count in zip(*np.unique(owners, return_counts=True), strict=True):
            # Chains that start far apart have the best chance to disagree.
            ends, scale = census.ends[census.labels == index], census.components[index].metric.scale
            ends = ends[far_apart(ends / scale, min(count, len(ends)))]
            positions.append(ends[np.arange(count) * len(ends) // count])
        return np.vstack(positions), owners

    def __repr__(self) -> str:
        target = self.reduction.target
        size, fixed = target.density.layout.size, self.reduction.fixed or ()
        lines = [
            f"{size:,} coordinate{'s' * (size != 1)}, "
            f"{target.rank:,} independent equation{'s' * (target.rank != 1)}, "
            f"solver: {target.solver}",
            *self._treatments(),
            *wrap(
                f"fixed on a limit: {', '.join(fixed)}" * bool(fixed), 98, subsequent_indent="  "
            ),
            *self._findings(),
            *(f"warning: {x}" for x in self.warnings),
        ]
        return "\n  ".join(["coarea.Plan", *lines])

    def _treatments(self) -> list[str]:
        target, landscape = self.reduction.target, self.reduction.starts.landscape
        lines = [f"{c.name} ({c.kind}): {self._solution(c)}" for c in target.solved]
        for constraint, is_lifted in zip(target.density.constraints, target.lifted, strict=True):
            is_linear = landscape.density.rows_of(constraint)[0] in landscape.linear
            if not landscape.survey.varies[landscape.density.rows_of(constraint)].any():
                how = "met by any values of the parameters"
            elif constraint.limits.value:
                how = "tied to a slack, which RATTLE follows"
            elif target.walls is not None:
                how = "a penalty, which the metric absorbs"
            elif is_lifted:
                how = "lifted, as a penalty would shorten the steps"
            elif constraint.is_soft:
                how = "a penalty, as lifting would cost more than it saves"
            elif is_linear:
                how = "projected out, as it is linear"
            else:
                how = "followed by RATTLE, as it is curved in the coordinates"
            if constraint.is_soft and self.method != "auto":
                how = f"{how.partition(',')[0]}, by method={self.method!r}"
            lines.append(f"{constraint.name} ({constraint.kind}): {how}")
        return lines

    def _solution(self, constraint: Constraint) -> str:
        """How a constraint is met that the sampler does not see."""
        target = self.reduction.target
        if target.walls is not None:
            is_bound = constraint.limits.value
            return "a wall, as it is linear" if is_bound else "eliminated, as it is linear"
        if self.reduction.fixed is None:
            return "met by construction, as it is linear and Gaussian"
        is_partial = any(c.name == constraint.name for c in target.density.constraints)
        return f"{'partly ' * is_partial}met by substitution, as it is linear"

    def _findings(self) -> list[str]:
        if self.is_log_concave:
            return ["components or modes: 1, as the density is log-concave"]
        if (census := self.census) is None:
            return ["components or modes: not searched for"]
        layout, count = self.reduction.target.density.layout, len(census.components)
        lines = [
            f"components or modes: {'at least ' * (not census.is_complete)}{count}, from "
            f"{len(census.labels)} starts and {self.gradients:,} gradients"
        ]
        if count > 1:
            means = np.array(
                [x.positions[:, : layout.size].mean(axis=0) for x in census.components]
            )
            scale = census.components[0].metric.scale[: layout.size]
            owners = layout.per_coordinate([p.name for p in layout])
            name = str(owners[np.argmax(np.ptp(means, axis=0) / scale)])
            values: Any = self.reduction.target.density.values
            for index, component in enumerate(census.components[:_SHOWN]):
                value = np.asarray(values(component.positions[-1, : layout.size])[name])
                shown = " ".join(np.array2string(value, precision=3, threshold=6).split())
                share = np.sum(census.labels == index)
                lines.append(f"  {index}: reached from {share} starts, as at {name} = {shown}")
            if count > _SHOWN:
                lines.append(f"  and {count - _SHOWN} more")
        if names := self.moves.names:
            lines.append(f"moves: {', '.join(_MOVES[x] for x in names)}")
        return lines
