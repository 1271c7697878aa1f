"""Stan's own view of a program, through stanli: its errors, its gradients, its generated draws."""

import base64
import ctypes
import json
import os
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from threading import Lock
from typing import Any

import numpy as np
import stanli

from coarea.errors import ModelError
from coarea.frontends.stan.language.source import Source
from coarea.frontends.stan.language.syntax import Node
from coarea.frontends.stan.rewriting import comparable
from coarea.model.program import Arrays

_LOCATED = re.compile(
    r"(\w+) error in 'string', line (\d+), column (-?\d+).*?:\n(?: +-{9,}\n.*? +-{9,}\n)?(.*)",
    re.DOTALL,
)
_INTERPRET = "STANLI_WA_FORCE_INTERP"
_BUILDING = Lock()


class StanliError(ModelError):
    """stanli cannot run a program that Stan's compiler accepts."""


def check_types(source: Source) -> str:
    """The compiled program, or the compiler's message at the line of the user's file."""
    try:
        return stanli.stan_to_mir(source.text)
    except RuntimeError as error:
        if not (match := _LOCATED.search(str(error))):
            raise ModelError(f"{source.where(1)}: Stan cannot compile this. {error}") from None
        kind, line, column, cause = match.groups()
        raise ModelError(
            f"{source.where(int(line))}: {kind.lower()} error. {' '.join(cause.split())}\n"
            f"{source.quote(int(line), max(int(column), 0))}"
        ) from None


def _without_eval(compiled: str) -> str:
    """The compiler passes an expression to a recursive function as `eval(x)`; stanli needs `+x`."""
    header, _, code = compiled.partition(":")
    if header != "STANLI2":
        return compiled
    call = b"\x04\x00\x04\x00\x00\x00"
    edited = base64.b64decode(code).replace(call + b"eval", call + b"plus")
    return f"{header}:{base64.b64encode(edited).decode()}"


@contextmanager
def _interpreting(is_wanted: bool) -> Iterator[None]:
    """stanli takes this option from the environment only, as it builds a model."""
    if is_changed := is_wanted and _INTERPRET not in os.environ:
        os.environ[_INTERPRET] = "1"
    try:
        yield
    finally:
        if is_changed:
            del os.environ[_INTERPRET]


@dataclass(frozen=True)
class Reference:
    name: str
    compiled: str
    data: Mapping[str, np.ndarray]
    is_interpreted: bool = False
    """Whether its outputs come from stanli's plain interpreter, and not from an optimised graph."""

    @classmethod
    def of(
        cls,
        source: Source,
        program: Node,
        data: Mapping[str, np.ndarray],
        outputs: Sequence[str],
        without: str = "",
        empty: Sequence[Node] = (),
    ) -> "Reference":
        """The `comparable` program, in a form in which stanli runs it and gives these `outputs`."""
        name = source.where(1).rpartition(":")[0]

        def attempt(is_second_try: bool) -> Reference:
            edited = comparable(source, program, empty, without, is_second_try)
            reference = cls(name, _without_eval(check_types(edited)), data)
            reference.columns(outputs)
            return reference

        try:
            return attempt(False)
        except StanliError:
            return attempt(True)

    def __reduce__(self) -> Any:
        return Reference, (self.name, self.compiled, self.data, self.is_interpreted)

    @property
    def _model(self) -> Any:
        return self._built[0]

    @cached_property
    def _built(self) -> tuple[Any, str]:
        """The model, and what stanli has to say of it."""
        data = json.dumps({name: x.tolist() for name, x in self.data.items()})
        try:
            with (
                _BUILDING,
                _interpreting(self.is_interpreted),
                warnings.catch_warnings(record=True) as notes,
            ):
                # It warns where it is slow. Where it fails, there is an error below.
                warnings.simplefilter("always", RuntimeWarning)
                model = stanli.Model(mir=self.compiled, data=data)
            return model, " ".join(str(note.message) for note in notes)
        except RuntimeError as error:
            cause = str(error).partition(" | in: ")[0]
            raise StanliError(f"{self.name}: stanli cannot run this program: {cause}.") from None

    @property
    def size(self) -> int:
        return int(self._model.n_unconstrained)

    def log_density(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        """With its gradient. Minus infinity where Stan rejects the point."""
        model = self._model
        try:
            return model.log_prob_grad(point)
        except RuntimeError:
            return -np.inf, np.zeros_like(point)

    def columns(self, names: Sequence[str]) -> dict[str, np.ndarray]:
        """Where each element of these variables is in a row of Stan's output."""
        from stanio import parse_header

        labels, is_complete = self._model._column_names()
        if names and not is_complete:
            causes = re.findall(r"\(stanli [\w ]+: (.*?)(?: \| in: |\)[.,])", self._built[1])
            raise StanliError(
                f"{self.name}: stanli cannot run this program: {'; '.join(dict.fromkeys(causes))}."
            )
        if not names:
            return {}
        header = ",".join(re.sub(r"[\[,]", ".", label).rstrip("]") for label in labels)
        variables, numbers = parse_header(header), np.arange(len(labels))
        return {
            x: variables[x].extract_reshape(numbers).astype(int) for x in names if x in variables
        }

    def outputs(self, point: np.ndarray, columns: Arrays) -> Arrays:
        """The variables in these columns; none if a statement fails."""
        if not columns:
            return {}
        # stanli has this call in its C interface only, which is why its version is pinned.
        point, row = np.ascontiguousarray(point, float), np.empty(self._width)
        pointers = (x.ctypes.data_as(ctypes.POINTER(ctypes.c_double)) for x in (point, row))
        if stanli._lib.stanli_wa_row(ctypes.c_void_p(self._model._m), *pointers):
            return {}
        return {name: row[where] for name, where in columns.items()}

    @cached_property
    def _width(self) -> int:
        return len(self._model._column_names()[0])

    def generate(self, points: np.ndarray, columns: Arrays, seeds: np.ndarray) -> Arrays:
        """`points` is (chains, draws, coordinates). A draw whose statements fail is NaN."""
        drawn = {x: np.full((*points.shape[:2], *at.shape), np.nan) for x, at in columns.items()}
        for chain, seed in enumerate(seeds):
            stanli._lib.stanli_wa_seed(ctypes.c_void_p(self._model._m), ctypes.c_uint32(seed))
            for draw, point in enumerate(points[chain]):
                for name, value in self.outputs(point, columns).items():
                    drawn[name][chain, draw] = value
        return drawn
