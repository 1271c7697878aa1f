"""What the user said: a program, and the constraints on it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from coarea.errors import ModelError
from coarea.model.constraint import Constraint, Measure, check_measure, state_constraint
from coarea.model.law import Law
from coarea.model.program import Program
from coarea.model.quantity import Quantity
from coarea.model.traced import Traced

if TYPE_CHECKING:
    from numpyro.distributions import Distribution


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A Bayesian model with equality constraints. It is immutable: methods return a new one.

    Build one with `from_numpyro`, `from_pymc`, `from_stan` or `from_log_density`.
    """

    program: Program
    constraints: tuple[Constraint, ...] = ()
    has_likelihood: bool = True
    laws: tuple[Law, ...] = ()
    """What `set_prior` has done, with the error of each estimate."""
    extensions: int = 0
    """How often those estimates have been extended to follow a posterior."""

    def constrain(
        self,
        quantity: Quantity,
        value: Any = 0.0,
        *,
        scale: Any = None,
        noise: "Distribution | None" = None,
        measure: Measure = "conditional",
        keep: str | Sequence[str] = (),
        name: str | None = None,
    ) -> "Model":
        """Require a quantity to equal a value, exactly or nearly.

        Parameters
        ----------
        quantity
            The name of a parameter or derived quantity, or a JAX function of the dict `p` that
            holds them all. It may have any shape.
        value
            A number, or an array that broadcasts to the quantity.
        scale
            None or 0 makes the constraint rigid. A number, an array (whose zeros are rigid) or a
            quantity such as a parameter makes it soft: quantity = value + scale × noise.
        noise
            A NumPyro distribution on the reals, possibly multivariate. The default is a standard
            normal.
        measure
            "conditional" conditions on the quantity, as if it were observed. "surface" takes
            the density with respect to area on the level set, in the declared parameters.
        keep
            Hyperparameters whose prior the constraint must not tilt: one scalar, or any number
            if the quantity is linear in parameters that are Gaussian given them.
        name
            What messages and reports call it. The default is the name of the quantity or the
            function, or else `constraint_1`, `constraint_2`, …
        """
        name = name or self.name_for(
            quantity, f"constraint_{len({c.name for c in self.constraints}) + 1}"
        )
        kept = tuple(keep or ()) if isinstance(keep, list | tuple | set | None) else (keep,)
        added = state_constraint(self.program, quantity, value, scale, noise, measure, kept, name)
        return self._with(self.constraints + added)

    def set_prior(
        self,
        quantity: Quantity,
        distribution: "Distribution",
        *,
        auxiliary: Quantity | Sequence[Quantity] | None = None,
        pooling: float = 1.0,
        name: str | None = None,
        seed: int = 0,
    ) -> "Model":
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
        return set_prior(self, quantity, distribution, auxiliary, pooling, name, seed)

    def prior(self) -> "Model":
        """The model without its likelihood. Constraints and factors stay."""
        for name in sorted(self.program.unclassified):
            raise ModelError(
                f"The term at {self.program.sources.get(name, name)} may be prior or likelihood, "
                "so the prior is unknown. Write it as a density statement of its own, with `~`, "
                "`_lpdf` or `_lpmf`; or keep to the functions that need no prior."
            )
        return replace(self, has_likelihood=False)

    def with_measure(self, measure: Measure) -> "Model":
        """The model with every constraint under this measure."""
        check_measure(measure, "every constraint")
        return self._with(tuple(replace(c, measure=measure) for c in self.constraints))

    @property
    def settled(self) -> "Model":
        """The same, with an estimated term in place of a `keep` that has no closed form."""
        if not any(constraint.keep for constraint in self.constraints):
            return self
        from coarea.priors.keep import settle_keep

        return settle_keep(self)

    @cached_property
    def log_terms(self) -> Traced:
        """The density's terms by statement, and the bijectors' log Jacobians by parameter."""
        dropped = frozenset() if self.has_likelihood else self.program.likelihood
        return self.program.run.select(
            lambda run: (
                {name: term for name, term in run.terms.items() if name not in dropped},
                run.log_jacobians,
            )
        )

    @property
    def summary(self) -> str:
        """The constraints in words, as a trace records them."""
        return "; ".join(f"{c.name} ({c.kind})" for c in self.constraints)

    @property
    def kinds(self) -> str:
        """The summary without the names."""
        return "; ".join(c.kind for c in self.constraints)

    def __repr__(self) -> str:
        types = self.program.values.types

        def listed(names: tuple[str, ...]) -> str:
            return ", ".join(f"{name}{list(types[name].shape) or ''}" for name in names) or "none"

        return (
            f"coarea.Model\n  parameters: {listed(self.program.parameters)}\n"
            f"  derived: {listed(self.program.derived)}\n  constraints: {self.summary or 'none'}"
        ) + "".join(f"\n  prior set: {law}" for law in self.laws)

    def _with(self, constraints: tuple[Constraint, ...]) -> "Model":
        surface = [c for c in constraints if c.measure == "surface"]
        rows, size = sum(c.size for c in surface), self.program.layout.size
        if rows > size:
            raise ModelError(
                f"With {surface[-1].name!r}, the surface measure has more equations ({rows}) than "
                f"parameters ({size}), so det G is zero everywhere. "
                "Use measure='conditional', or leave out the redundant equations."
            )
        return replace(self, constraints=constraints)

    @staticmethod
    def name_for(quantity: Quantity, otherwise: str) -> str:
        name = quantity if isinstance(quantity, str) else getattr(quantity, "__name__", "<lambda>")
        return otherwise if name == "<lambda>" else name


def require_model(model: object, caller: str) -> None:
    if not isinstance(model, Model):
        package = type(model).__module__.partition(".")[0]
        owner = f"{package}'s " * (package != "builtins")
        raise ModelError(
            f"`{caller}` takes a coarea Model, not {owner}{type(model).__name__}. "
            "Build one with coarea.from_numpyro, from_pymc, from_stan or from_log_density."
        )
