"""Stan's own view of a program, through stanli: its errors, its gradients, its generated draws."""

import ctypes
import json
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import stanli

from coarea.errors import ModelError
from coarea.frontends.stan.language.source import Source
from coarea.model.program import Arrays

_LOCATED = re.compile(
    r"(\w+) error in 'string', line (\d+), column (-?\d+).*?:\n(?: +-{9,}\n.*? +-{9,}\n)?(.*)",
    re.DOTALL,
)


def check_types(source: Source) -> str:
    """The compiled program, or the compiler's message at the line of the user's file."""
    try:
        return stanli.stan_to_mir(source.text)  # type: ignore[no-any-return]
    except RuntimeError as error:
        if not (match := _LOCATED.search(str(error))):
            raise ModelError(f"{source.where(1)}: Stan cannot compile this. {error}") from None
        kind, line, column, cause = match.groups()
        raise ModelError(
            f"{source.where(int(line))}: {kind.lower()} error. {' '.join(cause.split())}\n"
            f"{source.quote(int(line), max(int(column), 0))}"
        ) from None


@dataclass(frozen=True)
class Reference:
    name: str
    compiled: str
    data: Mapping[str, np.ndarray]

    def __reduce__(self) -> Any:
        return Reference, (self.name, self.compiled, self.data)

    @property
    def _model(self) -> Any:
        return self._built[0]

    @cached_property
    def _built(self) -> tuple[Any, str]:
        """The model, and what stanli has to say of it."""
        data = json.dumps({name: x.tolist() for name, x in self.data.items()})
        try:
            with warnings.catch_warnings(record=True) as notes:
                # It warns where it is slow. Where it fails, there is an error below.
                warnings.simplefilter("always", RuntimeWarning)
                model = stanli.Model(mir=self.compiled, data=data)
            return model, " ".join(str(note.message) for note in notes)
        except RuntimeError as error:
            cause = str(error).partition(" | in: ")[0]
            raise ModelError(
                f"{self.name}: stanli cannot run this program, so coarea cannot confirm its log "
                f"density. {cause}"
            ) from None

    @property
    def size(self) -> int:
        return int(self._model.n_unconstrained)

    def log_density(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        """With its gradient. Minus infinity where Stan rejects the point."""
        model = self._model
        try:
            return model.log_prob_grad(point)  # type: ignore[no-any-return]
        except RuntimeError:
            return -np.inf, np.zeros_like(point)

    def columns(self, names: list[str]) -> dict[str, np.ndarray]:
        """Where each element of these variables is in a row of Stan's output."""
        from stanio import parse_header

        labels, is_complete = self._model._column_names()
        if names and not is_complete:
            causes = re.findall(r"\(stanli [\w ]+: (.*?)(?: \| in: |\)[.,])", self._built[1])
            raise ModelError(
                f"{self.name}: stanli cannot run the generated quantities: "
                f"{'; '.join(dict.fromkeys(causes))}."
            )
        header = ",".join(re.sub(r"[\[,]", ".", label).rstrip("]") for label in labels)
        variables, numbers = parse_header(header), np.arange(len(labels))
        return {
            x: variables[x].extract_reshape(numbers).astype(int) for x in names if x in variables
        }

    def generate(self, points: np.ndarray, columns: Arrays, seeds: np.ndarray) -> Arrays:
        """`points` is (chains, draws, coordinates). A draw whose statements fail is NaN."""
        # stanli has these calls in its C interface only, which is why its version is pinned.
        library, handle = stanli._lib, ctypes.c_void_p(self._model._m)
        pointer = ctypes.POINTER(ctypes.c_double)
        row = np.empty(len(self._model._column_names()[0]))
        drawn = {name: np.empty((*points.shape[:2], *x.shape)) for name, x in columns.items()}
        for chain, seed in enumerate(seeds):
            library.stanli_wa_seed(handle, ctypes.c_uint32(seed))
            for draw, point in enumerate(np.ascontiguousarray(points[chain], float)):
                if library.stanli_wa_row(
                    handle, *(x.ctypes.data_as(pointer) for x in (point, row))
                ):
                    row[:] = np.nan
                for name, where in columns.items():
                    drawn[name][chain, draw] = row[where]
        return drawn
