"""The model that users hold: a `Problem`, with the methods that run a sampler."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Self, cast

from coarea.model.problem import Problem
from coarea.model.quantity import Quantity
from coarea.priors.keep import settled

if TYPE_CHECKING:
    from numpyro.distributions import Distribution


class Model(Problem):
    """A Bayesian model with constraints and bounds. It is immutable: methods return a new one.

    Build one with `from_numpyro`, `from_pymc`, `from_stan` or `from_log_density`.
    """

    def set_prior(
        self,
        quantity: Quantity,
        distribution: "Distribution",
        *,
        auxiliary: Quantity | Sequence[Quantity] | None = None,
        pooling: float = 1.0,
        name: str | None = None,
        seed: int = 0,
    ) -> Self:
        """Give a quantity a distribution under the prior, in place of the one that it has.

        The prior is multiplied by the new density over the old, which leaves everything else as
        it was, given the quantity. The old density is exact for a map with as many outputs as
        inputs. Otherwise it is estimated now, for at most two outputs: see `Model.laws`.

        Parameters
        ----------
        quantity
            A name or a function of `p`.
        distribution
            A continuous NumPyro distribution that broadcasts to the quantity. Its support may be
            narrower than the quantity's range.
        auxiliary
            A quantity, or a list of them, that makes the map square. The Jacobian of the padded
            map then weights each level set, which for a flat prior leaves the auxiliaries flat.
        pooling
            Between 0 and 1. Below 1, the quantity's density is new^pooling × old^(1 - pooling),
            as in Bayesian melding.
        name
            What messages and plots call it. The default is the quantity's name.
        seed
            For the estimate.
        """
        from coarea.priors.set_prior import set_prior

        name = name or self.name_for(quantity, f"quantity_{len(self.laws) + 1}")
        return cast(Self, set_prior(self, quantity, distribution, auxiliary, pooling, name, seed))

    @property
    def settled(self) -> Self:
        """The same, with an estimated term in place of a `keep` that has no closed form."""
        return cast(Self, settled(self))
