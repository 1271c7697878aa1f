"""Run a loop's iterations side by side if that gives the same result, and in order if not.

Indexes are data, so whether an iteration depends on another is found exactly, by running them
all and comparing what each read with what the others wrote.
"""

from collections import ChainMap
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from coarea.errors import ModelError
from coarea.frontends.stan.language.syntax import Node, assigned, jumps
from coarea.frontends.stan.runtime.lanes import Lanes
from coarea.frontends.stan.runtime.memory import KNOWN
from coarea.frontends.stan.runtime.overlays import Accumulator, Overlay, View
from coarea.frontends.stan.runtime.recurrence import Scan, forced
from coarea.frontends.stan.values import RaggedError, StanError, Value, spread

if TYPE_CHECKING:
    from coarea.frontends.stan.runtime.statements import Machine

MAX_LANES = 20_000_000
# Up to here, writing out the iterations is cheaper than a scan.
_SHORT = 4
_MAX_ATTEMPTS = 4
# Each step of a scan computes every group of lanes.
_MAX_SCANNED_GROUPS = 4


class Loop:
    """`for (name in first:last) body`."""

    def __init__(
        self, machine: "Machine", name: str, first: Value, last: Value, body: Node, lanes: Lanes
    ) -> None:
        self._machine, self._name, self._body, self._lanes = machine, name, body, lanes
        self._first = spread(first.known("a loop bound"), lanes.count)
        self._lengths = np.maximum(last.known("a loop bound") - self._first + 1, 0)
        self._recurrent: set[str] = set()
        self._guesses: dict[str, np.ndarray] = {}
        self._groups = 0

    def run(self) -> None:
        if self._lengths.sum() > MAX_LANES:
            raise StanError(f"the loop has more than {MAX_LANES:,} iterations, which is the limit.")
        if self._lengths.max() < 2 or jumps(self._body) - {"continue"} or not self._at_once():
            self._in_order()

    def _in_order(self) -> None:
        machine, lanes = self._machine, self._lanes
        with machine.scoped():
            machine.flag("break", lanes)
            for step in range(self._lengths.max()):
                running = lanes.where(Value(self._lengths > step))
                running = running and machine.not_jumped(jumps(self._body) - {"continue"}, running)
                if running is None:
                    return
                index = self._first[running.rows_in(lanes)] + step
                machine.iterate(self._body, running, {self._name: _shared(index)})

    def _at_once(self) -> bool:
        origins = np.repeat(np.arange(self._lanes.count), self._lengths)
        steps = np.arange(len(origins)) - np.searchsorted(origins, origins)
        ledger, heap = self._machine.ledger, self._machine.heap
        entries, arrays = len(ledger), len(heap.arrays)
        for _ in range(_MAX_ATTEMPTS):
            lanes = self._lanes.select(origins)
            lanes = replace(lanes, steps=steps) if self._recurrent else lanes
            views = self._views(lanes)
            overlays = {name: x for name, x in views.items() if isinstance(x, Overlay)}
            arrays, self._groups = len(heap.arrays), 0
            try:
                self._run_group(lanes, lanes, self._first[origins] + steps, views)
            except ModelError:
                # The fault may come from a value that an earlier iteration would have changed.
                if not any(x.inherited for x in overlays.values()):
                    raise
                del ledger[entries:]
                return False
            stale = {name: x for name, x in overlays.items() if not x.is_recurrent and _is_stale(x)}
            if not stale:
                if self._recurrent:
                    Scan([overlays[name] for name in sorted(self._recurrent)], steps).solve()
                    heap.arrays[arrays:] = map(forced, heap.arrays[arrays:])
                    ledger[entries:] = [entry.map(forced) for entry in ledger[entries:]]
                for view in views.values():
                    view.outer.from_data |= view.from_data
                    view.commit()
                return True
            del ledger[entries:]
            if not self._revise(stale):
                break
        return False

    def _views(self, lanes: Lanes) -> dict[str, View]:
        scope, views = self._machine.scope, dict[str, View]()
        for name, is_sum in assigned(self._body).items():
            if name not in scope:
                continue
            if is_sum and (self._lanes.steps is None or isinstance(scope[name], Accumulator)):
                views[name] = Accumulator(scope[name], lanes)
            else:
                views[name] = overlay = Overlay(scope[name], lanes)
                overlay.is_recurrent = name in self._recurrent
                overlay.guess = self._guesses.get(name)
        return views

    def _run_group(
        self, group: Lanes, lanes: Lanes, index: np.ndarray, views: dict[str, Any]
    ) -> None:
        machine = self._machine
        saved, entries = [dict(vars(x)) for x in views.values()], len(machine.ledger)
        outer, machine.loop = machine.loop, lanes
        try:
            with machine.scoped(ChainMap(views, machine.scope)):
                machine.iterate(self._body, group, {self._name: Value(index[group.rows_in(lanes)])})
            self._groups += 1
        except RaggedError as error:
            del machine.ledger[entries:]
            for view, state in zip(views.values(), saved, strict=True):
                vars(view).update(state)
            keys = np.full(group.count, error.keys[0])
            keys[error.lanes.rows_in(group)] = error.keys
            for key in np.unique(keys):
                self._run_group(group.select(np.flatnonzero(keys == key)), lanes, index, views)
        finally:
            machine.loop = outer

    def _revise(self, stale: dict[str, Overlay]) -> bool:
        """Prepare an attempt that takes account of what the iterations pass on, if there is one."""
        guesses = {name: x.better_guess() for name, x in stale.items()}
        if counters := {name: guess for name, guess in guesses.items() if guess is not None}:
            self._guesses |= counters
            return True
        self._recurrent |= set(stale)
        return (
            self._lanes.steps is None
            and self._lengths.max() > _SHORT
            and self._groups <= _MAX_SCANNED_GROUPS
            and any((x.contents.addresses != KNOWN).any() for x in stale.values())
        )


def _is_stale(overlay: Overlay) -> bool:
    if overlay.guess is None:
        return overlay.carries
    return not np.array_equal(overlay.guess, overlay.better_guess())  # type: ignore[arg-type]


def _shared(numbers: np.ndarray) -> Value:
    return Value(numbers[:1] if (numbers == numbers[0]).all() else numbers)
