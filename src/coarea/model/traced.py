"""A user's function, frozen as a JAX program whose data are arguments.

Two functions that provably compute alike are equal as pytree structures, whatever Python
objects they came from. So a model built again, or with other data of the same shape, compiles
nothing.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from coarea.compilation import equations
from coarea.errors import CoareaError, ModelError
from coarea.model.freezing import apply, frozen
from coarea.model.purity import pure
from coarea.model.signature import Signature, open_signature
from coarea.model.sparse_products import sparse_products
from coarea.preconditions import check_process

RESHAPES = {"broadcast_in_dim", "convert_element_type", "copy", "reshape", "squeeze"}
"""Operations that keep every element of their one operand."""
_PICKS = {*RESHAPES, "concatenate", "gather", "slice", "stack"} - {"convert_element_type"}


@dataclass(frozen=True, eq=False)
class _Code:
    jaxpr: Jaxpr
    inputs: Any
    outputs: Any

    @cached_property
    def signature(self) -> tuple[Signature, Any, Any]:
        return open_signature(self.jaxpr), self.inputs, self.outputs

    def __hash__(self) -> int:
        return hash(self.signature[0].digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Code) and self.signature == other.signature


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Traced:
    """A pure function of one pytree."""

    constants: list[np.ndarray]
    code: _Code = field(metadata={"static": True})

    def __call__(self, argument: Any) -> Any:
        results = jax.core.eval_jaxpr(self.code.jaxpr, self.constants, *self._leaves(argument))
        return jax.tree.unflatten(self.code.outputs, results)

    def overridden(self, argument: Any, changes: Mapping[Any, Callable[..., Any]]) -> Any:
        """The result, if each of these variables of the program is changed as it is computed."""
        jaxpr, known = self.code.jaxpr, {}

        def note(variables: Any, arrays: Any) -> None:
            for variable, array in zip(variables, arrays, strict=True):
                known[variable] = changes[variable](array) if variable in changes else array

        def read(variables: Any) -> list[Any]:
            return [x.val if isinstance(x, Literal) else known[x] for x in variables]

        note([*jaxpr.constvars, *jaxpr.invars], [*self.constants, *self._leaves(argument)])
        for equation in jaxpr.eqns:
            note(equation.outvars, apply(equation, *read(equation.invars)))
        return jax.tree.unflatten(self.code.outputs, read(jaxpr.outvars))

    def _leaves(self, argument: Any) -> list[Any]:
        if isinstance(argument, dict):  # It may have gained entries since the tracing.
            argument = {name: argument[name] for name in self.code.inputs.node_data()[1]}
        return self.code.inputs.flatten_up_to(argument)

    @property
    def variables(self) -> Any:
        """The program's variables that hold the result."""
        return jax.tree.unflatten(self.code.outputs, self.code.jaxpr.outvars)

    def given(self, some: dict[str, Any]) -> Any:
        """The result, from only those entries of a dict argument that it `reads`."""
        variables = jax.tree.unflatten(self.code.inputs, self.code.jaxpr.invars)
        return self(
            {
                name: some.get(name, np.zeros(x.aval.shape)).astype(x.aval.dtype)
                for name, x in variables.items()
            }
        )

    @property
    def types(self) -> Any:
        """The shapes and dtypes of the result."""
        avals: list[Any] = [variable.aval for variable in self.code.jaxpr.outvars]
        types = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]
        return jax.tree.unflatten(self.code.outputs, types)

    @property
    def work(self) -> float:
        """About how many numbers one call computes."""
        return _work(self.code.jaxpr)

    @property
    def has_open_loop(self) -> bool:
        """Whether its running time depends on its argument, as an adaptive solver's does."""
        names = (equation.primitive.name for equation in equations(self.code.jaxpr))
        return any(name == "while" or name.endswith("callback") for name in names)

    @property
    def reads_data(self) -> bool:
        """Whether the result may depend on an array of reals that are not all the same."""
        jaxpr = self.code.jaxpr
        _, live = _slice(jaxpr, jaxpr.outvars)
        arrays = (
            np.asarray(x) for v, x in zip(jaxpr.constvars, self.constants, strict=True) if v in live
        )
        return any(x.dtype.kind == "f" and x.size and np.ptp(x) != 0 for x in arrays)

    @property
    def summands(self) -> int:
        """How many numbers its one result holds, or is the sum of."""
        return _summands(self.code.jaxpr)

    @property
    def is_angle(self) -> bool:
        """Whether each element of its result comes straight from `arctan2`."""
        return _is_angle(self.code.jaxpr)

    def select(self, part: Callable[[Any], Any]) -> "Traced":
        """Only `part` of the result, and only the operations that it needs."""
        return self.intermediates(part(self.variables))

    def intermediates(self, variables: Any) -> "Traced":
        """The function whose result is this pytree of the program's variables."""
        jaxpr = self.code.jaxpr
        results, outputs = jax.tree.flatten(variables)
        needed, _ = _slice(jaxpr, results)
        debug_info = jaxpr.debug_info.with_unknown_names()
        jaxpr = jaxpr.replace(eqns=needed, outvars=results, debug_info=debug_info)
        return Traced(self.constants, _Code(jaxpr, self.code.inputs, outputs))

    def inlined(self) -> "Traced":
        """With the operations of each `jit`ted helper in place of its call."""
        jaxpr, steps = self.code.jaxpr, list[JaxprEqn]()
        own = [*jaxpr.constvars, *jaxpr.invars]
        results = _inline(jaxpr, dict(zip(own, own, strict=True)), steps)
        code = replace(self.code, jaxpr=jaxpr.replace(eqns=steps, outvars=results))
        return Traced(self.constants, code)

    def folded(self) -> "Traced":
        """With all that follows from the data alone computed now, so that no loop repeats it."""
        jaxpr = self.code.jaxpr
        varying, from_data, hoisted = set(jaxpr.invars), set(jaxpr.constvars), []
        remaining = []
        for equation in jaxpr.eqns:
            variables = [x for x in equation.invars if not isinstance(x, Literal)]
            if varying.intersection(variables):
                varying.update(equation.outvars)
            elif from_data.intersection(variables):
                from_data.update(equation.outvars)
                # A broadcast is cheaper to repeat than to read.
                if equation.primitive.name != "broadcast_in_dim":
                    hoisted += equation.outvars
                    continue
            remaining.append(equation)
        needed, live = _slice(jaxpr.replace(eqns=remaining), jaxpr.outvars)
        constants = [x for x in (*jaxpr.constvars, *hoisted) if x in live]
        unused = jax.tree.unflatten(self.code.inputs, [None] * len(jaxpr.invars))
        code = _Code(
            jaxpr.replace(constvars=constants, eqns=needed), self.code.inputs, self.code.outputs
        )
        return Traced(self.intermediates(constants)(unused), code)

    def reads(self) -> set[str]:
        """The keys of a dict argument that the result may depend on."""
        jaxpr = self.code.jaxpr
        _, live = _slice(jaxpr, jaxpr.outvars)
        variables = jax.tree.unflatten(self.code.inputs, jaxpr.invars)
        return {name for name, variable in variables.items() if variable in live}


@contextmanager
def naming_errors(what: str) -> Iterator[None]:
    """Turn a failure in the user's code into a `ModelError` that says where it happened."""
    try:
        yield
    except CoareaError:
        raise
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise ModelError(
            f"JAX cannot trace {what}: {str(error).splitlines()[0]}\n"
            "Use jax.numpy in place of numpy, scipy or math, and jax.numpy.where in place of `if`."
        ) from error
    except Exception as error:
        raise ModelError(f"Tracing {what} failed with {type(error).__name__}: {error}") from error


def trace(function: Callable[[Any], Any], example: Any, what: str) -> Traced:
    """Trace `function` on arguments like `example`; `what` names it in an error."""
    check_process()
    with naming_errors(what), sparse_products():
        # JAX caches traces by identity, which would hide data that changed since the last one.
        jaxpr, result = jax.make_jaxpr(lambda x: function(x), return_shape=True)(example)
        jaxpr = frozen(pure(jaxpr))
    # The code outlives its model in the cache of executables, so it must not hold the data.
    bare = jaxpr.with_consts([None] * len(jaxpr.consts))
    return Traced(jaxpr.consts, _Code(bare, *map(jax.tree.structure, (example, result))))


def _inline(jaxpr: Jaxpr, renamed: dict[Any, Any], steps: list[JaxprEqn]) -> list[Any]:
    """Append the program's operations to the `steps`, with new variables. Returns its results."""

    def read(variables: Any) -> list[Any]:
        return [x if isinstance(x, Literal) else renamed[x] for x in variables]

    for equation in jaxpr.eqns:
        inputs = read(equation.invars)
        if equation.primitive.name == "jit" and not (inner := equation.params["jaxpr"]).consts:
            results = _inline(inner, dict(zip(inner.invars, inputs, strict=True)), steps)
        else:
            results = [Var(x.aval) for x in equation.outvars]
            steps.append(equation.replace(invars=inputs, outvars=results))
        renamed.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _slice(jaxpr: Jaxpr, results: list[Any]) -> tuple[list[Any], set[Any]]:
    live = {variable for variable in results if not isinstance(variable, Literal)}
    needed = []
    for equation in reversed(jaxpr.eqns):
        if not live.isdisjoint(equation.outvars):
            needed.append(equation)
            live.update(x for x in equation.invars if not isinstance(x, Literal))
    return needed[::-1], live


def _is_angle(jaxpr: Jaxpr) -> bool:
    angles = set()
    for equation in jaxpr.eqns:
        name, inner = equation.primitive.name, list(jaxprs_in_params(equation.params))
        inputs = [x for x in equation.invars if getattr(x.aval, "dtype", None) == np.float64]
        only_moves = name in _PICKS and all(
            x in angles for x in inputs if not isinstance(x, Literal)
        )
        if name == "atan2" or only_moves or (name == "jit" and _is_angle(inner[0])):
            angles.update(equation.outvars)
    return all(not isinstance(x, Literal) and x in angles for x in jaxpr.outvars)


def _summands(jaxpr: Jaxpr) -> int:
    counts: dict[Any, int] = {}

    def count(variable: Any) -> int:
        return 1 if isinstance(variable, Literal) else counts.get(variable, variable.aval.size)

    for equation in jaxpr.eqns:
        name, result = equation.primitive.name, equation.outvars[0]
        is_scaled = name in ("add", "sub", "neg", "mul", "div") and count(result) == 1
        if name == "reduce_sum" or is_scaled:
            counts[result] = max(map(count, equation.invars))
    return count(jaxpr.outvars[0])


def _work(jaxpr: Jaxpr) -> float:
    total = 0.0
    for equation in jaxpr.eqns:
        inner = sum(map(_work, jaxprs_in_params(equation.params)))
        # The length of a `while` is unknown; the adaptive solvers that use one are dear.
        repeats = 1000 if equation.primitive.name == "while" else equation.params.get("length", 1)
        sizes = [getattr(x.aval, "size", 1) for x in (*equation.invars, *equation.outvars)]
        total += inner * repeats if inner else max(sizes, default=0)
    return total
