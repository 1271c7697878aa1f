"""What the user said: a program, and the constraints on it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

from coarea.errors import ModelError
from coarea.model.bound import Bound, state_bound
from coarea.model.constraint import Constraint, Measure, check_measure, state_constraint
from coarea.model.law import Law
from coarea.model.program import Program
from coarea.model.quantity import Quantity
from coarea.model.traced import Traced
from coarea.preconditions import check_process

if TYPE_CHECKING:
    from numpyro.distributions import Distribution


@dataclass(frozen=True, eq=False, repr=False)
class Problem:
    """A model as plain data. The public `Model` adds the methods that need a sampler."""

    program: Program
    constraints: tuple[Constraint, ...] = ()
    has_likelihood: bool = True
    laws: tuple[Law, ...] = ()
    """What `set_prior` has done, with the error of each estimate."""
    extensions: int = 0
    """How often those estimates have been extended to follow a posterior."""
    bounds: tuple[Bound, ...] = ()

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
    ) -> Self:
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

    def bound(
        self, quantity: Quantity, lower: Any = None, upper: Any = None, *, name: str | None = None
    ) -> Self:
        """Require a quantity to stay within limits, element by element.

        The density is multiplied by 1 where lower ≤ quantity ≤ upper, and by 0 elsewhere. No
        Jacobian or Gram term is due, and the quantity is no part of any surface measure.

        Parameters
        ----------
        quantity
            The name of a parameter or derived quantity, or a JAX function of the dict `p` that
            holds them all. It may have any shape, and be linear or curved.
        lower, upper
            Numbers, or arrays that broadcast to the quantity. None or an infinity is no limit.
        name
            What messages and reports call it. The default is the name of the quantity or the
            function, or else `bound_1`, `bound_2`, …
        """
        name = name or self.name_for(quantity, f"bound_{len(self.bounds) + 1}")
        added = state_bound(self.program, quantity, lower, upper, name)
        return replace(self, bounds=self.bounds + added)

    def prior(self) -> Self:
        """The model without its likelihood. Constraints, bounds and factors stay."""
        for name in sorted(self.program.unclassified):
            raise ModelError(
                f"The term at {self.program.sources.get(name, name)} may be prior or likelihood, "
                "so the prior is unknown. Write it as a density statement of its own, with `~`, "
                "`_lpdf` or `_lpmf`; or keep to the functions that need no prior."
            )
        return replace(self, has_likelihood=False)

    def with_measure(self, measure: Measure) -> Self:
        """The model with every constraint under this measure."""
        check_measure(measure, "every constraint")
        return self._with(tuple(replace(c, measure=measure) for c in self.constraints))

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
        """The constraints and bounds in words, as a trace records them."""
        return "; ".join(f"{c.name} ({c.kind})" for c in self._conditions)

    @property
    def kinds(self) -> str:
        """The summary without the names."""
        return "; ".join(c.kind for c in self._conditions)

    @property
    def _conditions(self) -> list[Constraint | Bound]:
        return [*self.constraints, *self.bounds]

    def __repr__(self) -> str:
        types = self.program.values.types

        def listed(names: tuple[str, ...]) -> str:
            return ", ".join(f"{name}{list(types[name].shape) or ''}" for name in names) or "none"

        return (
            f"coarea.Model\n  parameters: {listed(self.program.parameters)}\n"
            f"  derived: {listed(self.program.derived)}\n  constraints: {self.summary or 'none'}"
        ) + "".join(f"\n  prior set: {law}" for law in self.laws)

    def _with(self, constraints: tuple[Constraint, ...]) -> Self:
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
    check_process()
    if isinstance(getattr(model, "model", None), Problem):
        raise ModelError(
            f"`{caller}` takes a coarea Model, and only `sample` a plan: pass `plan.model`."
        )
    if not isinstance(model, Problem):
        package = type(model).__module__.partition(".")[0]
        owner = f"{package}'s " * (package != "builtins")
        raise ModelError(
            f"`{caller}` takes a coarea Model, not {owner}{type(model).__name__}. "
            "Build one with coarea.from_numpyro, from_pymc, from_stan or from_log_density."
        )
