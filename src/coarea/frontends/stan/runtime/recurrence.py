"""Scan the part of a loop that depends on earlier iterations. All the rest stays vectorised.

The scan carries only the writes of as many iterations as the loop looks back.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from coarea.frontends.stan.runtime.overlays import Overlay
from coarea.frontends.stan.values import Deferred, held, padded, spread, take, xp

Step = Callable[[list[Any], list[Any], dict[int, Any]], Any]
"""From the carried windows, this iteration's inputs and the results so far, to one array."""


class Schedule:
    """Lanes, as a table with a row for each iteration. Short rows are filled with lane 0."""

    def __init__(self, steps: np.ndarray, length: int) -> None:
        order = np.argsort(steps, kind="stable")
        self.slots = np.empty(len(steps), int)
        self.slots[order] = np.arange(len(steps)) - np.searchsorted(steps[order], steps[order])
        self.width = int(self.slots.max()) + 1
        self.lanes = np.zeros((length, self.width), int)
        self.is_used = np.zeros((length, self.width), bool)
        self.lanes[steps, self.slots] = np.arange(len(steps))
        self.is_used[steps, self.slots] = True


class Scan:
    def __init__(self, overlays: Sequence[Overlay], steps: np.ndarray) -> None:
        self._length = int(steps.max()) + 1
        self._inputs: list[Any] = []
        self._steps: dict[int, Step] = {}
        self._overlays = overlays
        self._write_steps = [steps[x.written // x.size] for x in overlays]
        self._writes = [self._schedule(x) for x in self._write_steps]
        self._lags = [1] * len(overlays)
        self._sources = {
            id(recall): (number, overlay.sources(keys))
            for number, overlay in enumerate(overlays)
            for recall, keys in overlay.recalls
        }

    def solve(self) -> None:
        """Afterwards every deferred array of the loop can be `forced`."""
        states = [
            x.heap.load(x.contents, steps)
            for x, steps in zip(self._overlays, self._write_steps, strict=True)
        ]
        updates = [self._operand(x, own) for x, own in zip(states, self._writes, strict=True)]

        def advance(windows: list[Any], inputs: list[Any]) -> tuple[list[Any], list[Any]]:
            results: dict[int, Any] = {}
            latest = [
                spread(update(windows, inputs, results), own.width).astype(state.dtype)
                for update, own, state in zip(updates, self._writes, states, strict=True)
            ]
            pairs = zip(latest, windows, strict=True)
            return [
                jnp.append(x, old[: -len(x)]) if old.size > x.size else x for x, old in pairs
            ], latest

        windows = [
            jnp.zeros(lag * own.width, state.dtype)
            for lag, own, state in zip(self._lags, self._writes, states, strict=True)
        ]
        _, histories = jax.lax.scan(advance, windows, self._inputs, self._length)
        for overlay, history, own, steps in zip(
            self._overlays, histories, self._writes, self._write_steps, strict=True
        ):
            positions = steps * own.width + own.slots
            overlay.contents = overlay.heap.store(take(history, positions))
            for recall, _ in overlay.recalls:
                sources = self._sources[id(recall)][1]
                recall.result = xp.where(
                    sources >= 0, take(history, positions[sources]), recall.operands[0]
                )

    def _schedule(self, steps: np.ndarray) -> Schedule:
        return Schedule(steps, self._length)

    def _input(self, table: Any) -> Step:
        """A row of the table for each iteration."""
        if isinstance(table, np.ndarray) and (table == table[0]).all():
            return lambda *_: table[0]
        number = len(self._inputs)
        self._inputs.append(table)
        return lambda windows, inputs, results: inputs[number]

    def _operand(self, array: Any, schedule: Schedule) -> Step:
        if isinstance(array, Deferred):
            if id(array) not in self._steps:
                self._steps[id(array)] = _once(id(array), self._plan(array))
            return self._steps[id(array)]
        if len(array) == 1:
            return lambda *_: array
        within = np.arange(prod(array.shape[1:])).reshape(array.shape[1:])
        rows = padded(schedule.lanes * within.size, array.ndim + 1)
        return self._input(take(array, rows + within))

    def _plan(self, array: Deferred) -> Step:
        schedule = self._schedule(array.steps)
        if id(array) in self._sources:
            return self._recall(array, schedule)
        if array.function is None:
            (source,) = array.operands
            own, size = self._schedule(source.steps), prod(source.shape[1:])
            picks = own.slots[array.picks // size] * size + array.picks % size
            return self._gather(self._operand(source, own), picks[schedule.lanes])
        function = array.function
        operands = [self._operand(x, schedule) for x in array.operands]
        is_used = None if schedule.is_used.all() else self._input(schedule.is_used)

        def step(*state: Any) -> Any:
            arrays = [operand(*state) for operand in operands]
            if is_used:
                arrays = [held(is_used(*state), x) for x in arrays]
            return spread(function(*arrays), schedule.width)

        return step

    def _recall(self, array: Deferred, schedule: Schedule) -> Step:
        number, sources = self._sources[id(array)]
        own, is_found = self._writes[number], sources >= 0
        lags = padded(array.steps, sources.ndim) - self._write_steps[number][sources]
        self._lags[number] = max(self._lags[number], lags[is_found].max(initial=0))
        picks = np.where(is_found, (lags - 1) * own.width + own.slots[sources], 0)[schedule.lanes]
        # Where nothing was written yet any pick will do, and the last row's is often the only one.
        picks = np.where(is_found[schedule.lanes], picks, picks[-1])
        earlier = self._gather(lambda windows, *_: windows[number], picks)
        found = self._input(is_found[schedule.lanes])
        before = self._operand(array.operands[0], schedule)
        return lambda *state: xp.where(found(*state), earlier(*state), before(*state))

    def _gather(self, source: Step, table: np.ndarray) -> Step:
        picks = self._input(table)

        def step(*state: Any) -> Any:
            array, chosen = jnp.asarray(source(*state)), picks(*state)
            if isinstance(chosen, np.ndarray):
                return take(array, chosen)
            return array.ravel().at[chosen].get(mode="promise_in_bounds")

        return step


def _once(key: int, step: Step) -> Step:
    def remembered(windows: list[Any], inputs: list[Any], results: dict[int, Any]) -> Any:
        if key not in results:
            results[key] = step(windows, inputs, results)
        return results[key]

    return remembered


def forced(array: Any) -> Any:
    """In all lanes at once, now that the scan has given what each iteration inherits."""
    if not isinstance(array, Deferred):
        return array
    if array.result is None:
        operands = [forced(x) for x in array.operands]
        is_pick = array.function is None
        array.result = take(operands[0], array.picks) if is_pick else array.function(*operands)  # type: ignore[misc]
    return array.result
