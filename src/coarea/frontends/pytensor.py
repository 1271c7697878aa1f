"""Turn a PyTensor graph into a JAX function, or name the operation that has no JAX form."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from threading import RLock
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import ancestors
from pytensor.link.jax.dispatch import jax_funcify
from pytensor.tensor.random.type import RandomType

from coarea.errors import ModelError
from coarea.frontends import pytensor_functions  # noqa: F401  It registers JAX forms.
from coarea.frontends.pytensor_rewrites import prepare_for_jax

GRAPHS = RLock()
"""The lock for work on PyTensor's graphs, whose rewrites share state between threads."""


class Graph:
    """Named outputs of some inputs, with shared variables fixed at the values they have now."""

    def __init__(
        self,
        inputs: list[Any],
        outputs: Mapping[tuple[str, str], Any],
        shapes: Sequence[tuple[int, ...]] = (),
    ) -> None:
        """An output's key is its role and its variable's name. `shapes` are those of the inputs."""
        self._keys, fixed, self._numbers = list(outputs), dict[Any, Any](), {}
        for shared in ancestors(list(outputs.values())):
            if not isinstance(shared, SharedVariable) or isinstance(shared.type, RandomType):
                continue
            value = np.array(shared.get_value())
            # A constant that is a single number would become a part of the compiled program.
            is_number = value.ndim == 0 and value.dtype.kind == "f"
            fixed[shared] = shared.type() if is_number else pt.constant(value)
            if is_number:
                self._numbers[fixed[shared]] = value.reshape(1)
        # JAX needs the ends of a slice as numbers, so PyTensor must know every length.
        for x, shape in zip(inputs, shapes, strict=False):
            if None in x.type.shape:
                fixed[x] = pt.tensor(dtype=x.dtype, shape=shape)
        inputs = [fixed.get(x, x) for x in inputs]
        results = clone_replace(list(outputs.values()), fixed, rebuild_strict=False)
        for (_, name), result in zip(outputs, results, strict=True):
            if any(isinstance(x.type, RandomType) for x in ancestors([result])):
                raise ModelError(
                    f"{name!r} depends on random numbers, as from a minibatch, a simulator or "
                    "`.dist()`. Exact sampling needs a fixed density of all the data."
                )
        self._graph = FunctionGraph([*inputs, *self._numbers], results, clone=True)
        self._function: Callable[..., Any] | None = None

    def __call__(self, *arguments: Any) -> dict[str, dict[str, Any]]:
        """The outputs, by role and then by name."""
        self._function = self._function or self._translate()
        numbers = [jnp.asarray(x)[0] for x in self._numbers.values()]
        results = self._function(*arguments, *numbers)
        grouped: dict[str, dict[str, Any]] = {}
        for (role, name), result in zip(self._keys, results, strict=True):
            grouped.setdefault(role, {})[name] = jnp.asarray(result)
        return grouped

    def _translate(self) -> Callable[..., Any]:
        prepare_for_jax(self._graph)
        try:
            with jax.ensure_compile_time_eval():  # Masks and sizes must stay concrete.
                return jax_funcify(self._graph)
        except (NotImplementedError, ImportError, AttributeError) as error:
            raise next(self._refusals(), error) from error

    def _refusals(self) -> Iterator[ModelError]:
        for node in self._graph.toposort():
            try:
                jax_funcify(node.op, node=node)
            except (NotImplementedError, ImportError, AttributeError) as error:
                pairs = zip(self._keys, self._graph.outputs, strict=True)
                name = next(name for (_, name), x in pairs if set(node.outputs) & {*ancestors([x])})
                yield ModelError(
                    f"The operation {node.op}, in {name!r}, has no JAX form: {error}. Write it "
                    "with other operations, or register one with PyTensor's `jax_funcify`."
                )
