"""What a search has found: the components, and which of them each pilot ended in."""

from dataclasses import dataclass

import numpy as np

from coarea.planning.components import Component

NEGLIGIBLE, UNPLACED = -1, -2


@dataclass(frozen=True)
class Census:
    components: list[Component]
    """Those that may have mass, the heaviest first."""
    ends: np.ndarray
    """Where the pilot from each start has got to."""
    labels: np.ndarray
    """Of each start: the index of its component, `NEGLIGIBLE` or `UNPLACED`."""

    @property
    def is_complete(self) -> bool:
        return bool((self.labels != UNPLACED).all())

    def count_within(self, nats: float) -> int:
        """How many components seem to have at most so many nats less mass than the heaviest."""
        return sum(x.log_mass > self.components[0].log_mass - nats for x in self.components)

    @property
    def is_single(self) -> bool:
        return self.is_complete and len(self.components) == 1
