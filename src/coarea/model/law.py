"""A distribution that a quantity was given."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from coarea.model.traced import Traced

if TYPE_CHECKING:
    from coarea.model.problem import Problem


@dataclass(frozen=True, eq=False)
class Law:
    """What it takes is in the program's terms already."""

    name: str
    quantity: Traced
    method: str
    """How the density that the quantity had before was found."""
    error: float = 0.0
    """The standard error of the quantity's mean and sd under the new prior, in sds."""
    reach: tuple[np.ndarray, np.ndarray] | None = None
    """The values between which that density was estimated."""
    distribution: Any = None
    before: "Problem | None" = None
    log_weight: Traced | None = None
    """Its term, as a function of the quantity, if that is to be sampled as a coordinate."""
    extend: "Callable[[Problem, np.ndarray], Problem] | None" = None
    """Gives a model that has this law an estimate that covers these values of the quantity too."""

    @property
    def term(self) -> str:
        return f"law of {self.name}"

    @staticmethod
    def side(name: str) -> str:
        """The value that holds the sign of this quantity's Jacobian, if that can change."""
        return f"side of {name}"

    def __repr__(self) -> str:
        error = f", error {self.error:.2%} of an sd" if self.reach else ""
        return f"{self.name} ({self.method}{error})"
