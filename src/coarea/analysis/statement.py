"""What a user asked a scalar's prior to be, by `set_prior` or by a soft constraint."""

from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from coarea.errors import ImproperError, ModelError
from coarea.model.problem import Problem
from coarea.model.quantity import unknown_name
from coarea.model.traced import Traced
from coarea.priors.keep import settled
from coarea.priors.marginal import marginal
from coarea.profiles.plain import affordable_draws, draws_of


class Statement(NamedTuple):
    name: str
    quantity: Traced
    distribution: Any
    before: Problem
    after: Problem

    @classmethod
    def of(cls, model: Problem, name: str | None) -> "Statement":
        from numpyro import distributions as dist

        found = {}
        for c in model.constraints:
            if isinstance(c.scale, np.ndarray) and c.quantity.types.size == 1:
                affine = dist.transforms.AffineTransform(c.value[0], c.scale[0])
                law = dist.TransformedDistribution(c.noise_law.value or dist.Normal(), affine)
                others = tuple(x for x in model.constraints if x is not c)
                found[c.name] = cls(
                    c.name, c.quantity, law, replace(model, constraints=others), model
                )
        for x in model.laws:
            if x.before is not None and x.quantity.types.size == 1:
                found[x.name] = cls(x.name, x.quantity, x.distribution, x.before, model)
        if not found:
            raise ModelError(
                "The model states no prior for a scalar. Use `set_prior` or a soft constraint."
            )
        if name is not None and name not in found:
            raise unknown_name(name, found)
        return found[name or list(found)[-1]]

    @property
    def wanted(self) -> np.ndarray:
        """Draws of the stated law, if it can give any."""
        with suppress(NotImplementedError):
            return np.ravel(self.distribution.sample(jax.random.key(0), (10_000,)))
        return np.zeros(0)

    def density(self, places: np.ndarray) -> np.ndarray:
        def at(x: Any) -> Any:
            return self.distribution.log_prob(x).sum(), self.distribution.support(x).all()

        logs, is_inside = jax.vmap(at)(places.reshape(-1, *self.quantity.types.shape))
        return np.where(is_inside, np.exp(logs), 0.0)

    def draws(self, seed: np.random.SeedSequence) -> tuple[np.ndarray | None, np.ndarray]:
        """Of the quantity under the prior before, unless that is improper, and after."""

        def of(model: Problem) -> np.ndarray:
            inputs = model.program.parameters_behind(self.quantity.reads())
            prior = marginal(settled(model.prior()), inputs, np.random.default_rng(seed))
            count = affordable_draws(prior, 5e6, 1000, 10_000)
            return draws_of(prior, lambda _, p: self.quantity(p), count, seed.spawn(1)[0])[
                0
            ].ravel()

        after = of(self.after)
        with suppress(ImproperError):
            return of(self.before), after
        return None, after
