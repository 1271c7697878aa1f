"""Tell components and modes apart by the draws of pilot chains, and bound their masses.

Chains do not cross a gap in the level set or a deep valley of the density, so the two are treated
alike: a component is a region whose draws overlap no other's.
"""

from typing import NamedTuple

import numpy as np

from coarea.geometry.metric import Metric
from coarea.mcmc.adaptation import StepSize
from coarea.mcmc.chain import Chunk

# In nats. A region with under 5e-5 of another's mass would not show in a usual run.
NEGLIGIBLE_NATS = 10.0
# Two groups along a coordinate hold this share of its variance between them. A normal has 0.64, a
# uniform 0.75, and two normals that lie five sds apart 0.86.
_BIMODAL = 0.8
# At a lag of five draws. Chains with more give too few effective draws in a usual run.
_SLOW = 0.4
# Distances are taken to this many of a component's draws, which bounds their cost.
_LANDMARKS = 64


class Mass(NamedTuple):
    """Bounds on the log of a region's mass."""

    low: np.ndarray
    high: np.ndarray

    @classmethod
    def of(cls, draws: Chunk, metric: Metric, dimension: int) -> "Mass":
        """From the draws of one chain, or of several that are stacked.

        The log mass is the entropy less the mean energy. A Gaussian as wide as the draws has more
        entropy, and one with their accelerations has less (Stam's inequality).
        """
        offsets = metric.inverse().pull(draws.positions - draws.positions.mean(-2, keepdims=True))
        wide, stiff = ((x**2).sum(axis=-1).mean(axis=-1) for x in (offsets, draws.accelerations))
        widest, narrowest = (
            0.5 * dimension * np.log(x / max(dimension, 1) + 1e-300) for x in (wide, stiff)
        )
        # A level density exerts no force, and says nothing of its width.
        narrowest = np.where(stiff > 1e-6 * dimension, -narrowest, widest)
        energy = draws.stat("energy")
        level, noise = metric.log_volume - energy.mean(axis=-1), energy.std(axis=-1) / 2
        low, high = np.minimum(widest, narrowest) - noise, np.maximum(widest, narrowest) + noise
        return cls(*(np.nan_to_num(level + x, nan=-np.inf) for x in (low, high)))


class Component(NamedTuple):
    """A component of the level set, or a mode, as its pilot chains saw it."""

    positions: np.ndarray
    log_densities: np.ndarray
    metric: Metric
    step_size: StepSize
    steps: float
    """In a trajectory, on average."""
    mass: Mass

    @property
    def log_mass(self) -> float:
        """A rough estimate, which steers proposals and has no effect on the distribution."""
        return float(np.clip(self.mass, -1e300, 1e300).mean())

    @property
    def autocorrelation_time(self) -> float:
        """Of its slowest coordinate, as if the draws were autoregressive."""
        moves = np.ptp(self.positions, axis=0) > 1e-6 * self.metric.scale
        slowest = _autocorrelation(self.positions[:, moves], 1).max(initial=0.0)
        return float((1 + slowest) / max(1 - slowest, 1e-3)) if moves.any() else np.inf

    def joined(self, other: "Component") -> "Component":
        """With the other's draws too, and the tuning of the heavier one."""
        return max(other, self, key=lambda x: float(x.mass.low))._replace(
            positions=np.vstack([self.positions, other.positions]),
            log_densities=np.append(self.log_densities, other.log_densities),
            mass=Mass(*np.maximum(self.mass, other.mass)),
        )


def is_negligible(high: np.ndarray, components: list[Component]) -> np.ndarray:
    """Whether regions whose log mass is at most `high` are sure not to matter beside these."""
    return high < max((x.mass.low for x in components), default=-np.inf) - NEGLIGIBLE_NATS


def overlaps(
    reference: np.ndarray, others: np.ndarray, scale: np.ndarray, n_coordinates: int
) -> np.ndarray:
    """Whether each of some chains, (chains, draws, features), meets the draws of `reference`.

    One does not if its median of any feature is outside their range. The first features are
    coordinates, and the rest any functions of them. `scale` is a typical width of each.
    """
    centre = reference.mean(axis=0)
    reference, others = ((x - centre) / scale for x in (reference, others))
    ours, theirs = reference[:, :n_coordinates], others[..., :n_coordinates]
    is_apart = _lies_beyond(reference, others) | _lies_beyond(np.abs(ours), np.abs(theirs))

    # The first half of each chain says where to look, and the second half is judged there.
    (early, late), (first, second) = np.array_split(ours, 2), np.array_split(theirs, 2, axis=1)
    directions = first.mean(axis=1) - early.mean(axis=0)
    directions /= np.linalg.norm(directions, axis=1, keepdims=True) + 1e-300
    is_apart |= _lies_beyond((directions @ late.T)[..., None], second @ directions[..., None])

    # Curved components may share all their ranges, and yet keep their distance.
    landmarks, late = (x[:: -(-len(x) // _LANDMARKS)] for x in (early, late))
    usual = np.quantile(_distances(late, landmarks).min(axis=-1), 0.9)
    return ~(is_apart | (_distances(theirs, landmarks).min(axis=(1, 2)) > 1.5 * usual + 1e-5))


def slow_coordinates(draws: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Which columns of a chain's draws it is slow to explore. One that is pinned is not."""
    return (_autocorrelation(draws, 5)[0] > _SLOW) & (np.ptp(draws, axis=0) > 1e-6 * scale)


def two_groups(draws: np.ndarray) -> np.ndarray | None:
    """A mask that divides the draws, if they fall into two groups along one of their columns."""
    count, centre = len(draws), draws.mean(axis=0)
    ordered = np.sort(draws - centre, axis=0)
    sizes = np.arange(1, count)[:, None]
    shares = np.cumsum(ordered, axis=0)[:-1] ** 2 / (sizes * (count - sizes))
    shares /= ordered.var(axis=0) + 1e-300
    # A few outliers are no group.
    shares[:8], shares[-8:] = 0, 0
    if shares.max(initial=0) < _BIMODAL:
        return None
    cut, column = np.unravel_index(shares.argmax(), shares.shape)
    return (draws - centre)[:, column] > ordered[cut, column]


@np.errstate(all="ignore")
def nearest_component(draws: np.ndarray, references: list[np.ndarray]) -> np.ndarray:
    """For each draw, the index of the reference draws that it comes nearest to.

    Rows hold any features. Those that keep two references apart count, if there are any.
    """
    references = [x[:: -(-len(x) // _LANDMARKS)] for x in references]
    pooled = np.vstack(references)
    scale = np.mean([x.std(axis=0) for x in references], axis=0) + 0.01 * pooled.std(axis=0)
    is_usable = np.isfinite(scale) & (scale > 1e-7 * np.abs(pooled).max(axis=0))
    lowest, highest = (np.array([f(x, axis=0) for x in references]) for f in (np.min, np.max))
    divides = is_usable & (lowest.max(axis=0) > highest.min(axis=0))
    used = divides if divides.any() else is_usable
    owners = np.repeat(np.arange(len(references)), [len(x) for x in references])
    centre, scale = pooled[0, used], scale[used]
    blocks = np.array_split(draws[:, used], 1 + len(draws) * len(pooled) // 2**20)
    landmarks = (pooled[:, used] - centre) / scale
    nearest = [_distances((x - centre) / scale, landmarks).argmin(axis=1) for x in blocks]
    return owners[np.concatenate(nearest)]


def far_apart(points: np.ndarray, count: int) -> list[int]:
    """So many indices: the first point's, and then each time the farthest from those taken."""
    order, distances = [0], np.full(len(points), np.inf)
    while len(order) < count:
        distances = np.minimum(distances, np.linalg.norm(points - points[order[-1]], axis=1))
        distances[order[-1]] = -1
        order.append(int(np.argmax(distances)))
    return order


def _lies_beyond(reference: np.ndarray, others: np.ndarray) -> np.ndarray:
    """By more than three errors of the reference's mean, which is wide where it mixes slowly."""
    correlation = np.clip(_autocorrelation(reference, 1), 0, 0.99)
    effective = reference.shape[-2] * (1 - correlation) / (1 + correlation)
    # The projection's error is all the width of a coordinate that is pinned.
    margin = 3 * reference.std(axis=-2, keepdims=True) / np.sqrt(effective) + 1e-5
    middle = np.median(others, axis=1, keepdims=True)
    above = middle > reference.max(axis=-2, keepdims=True) + margin
    below = middle < reference.min(axis=-2, keepdims=True) - margin
    return (above | below).any(axis=(1, 2))


def _autocorrelation(draws: np.ndarray, lag: int) -> np.ndarray:
    squares = ((draws[..., lag:, :] - draws[..., :-lag, :]) ** 2).mean(axis=-2, keepdims=True)
    return 1 - squares / (2 * draws.var(axis=-2, keepdims=True) + 1e-300)


def _distances(points: np.ndarray, landmarks: np.ndarray) -> np.ndarray:
    squares = (points**2).sum(axis=-1)[..., None] + (landmarks**2).sum(axis=-1)
    return np.sqrt(np.maximum(squares - 2 * points @ landmarks.T, 0))
