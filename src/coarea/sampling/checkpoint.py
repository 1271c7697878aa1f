"""Keep a run's progress in a folder, in the format that docs/long-runs.md describes.

Draws are appended to one file. The state then replaces the last one in a single step, and says
how much of that file counts. So wherever a run is killed, the folder holds a whole checkpoint.
"""

import json
import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol
from zipfile import BadZipFile

import numpy as np
from jax import Array

from coarea.compilation import Rowwise
from coarea.errors import CoareaError, ModelError
from coarea.mcmc.chain import Snapshot
from coarea.model.program import Layout
from coarea.model.traced import Traced
from coarea.planning.plan import Plan
from coarea.sampling import migration
from coarea.sampling.draws_file import DrawsFile
from coarea.sampling.identity import Identity
from coarea.sampling.state_file import Progress, State

FORMAT = 2
_STATE, _DRAWS, _LOCK = "state.npz", "draws.bin", "lock"
# Saves are at least this many seconds apart, and this many times what a state takes to write.
_INTERVAL, _REST = 1.0, 100


class Sampler(Protocol):
    @property
    def snapshot(self) -> Snapshot: ...


class Keeper:
    """Stands in for a checkpoint where there is none."""

    @property
    def warnings(self) -> list[str]:
        """Those of every plan under which a stored draw was made."""
        return []

    def generator(self, key: int) -> int:
        """Which child of the seed generates further quantities. A new run takes `key`."""
        return key

    def resume(self, plan: Plan, samplers: list[Any]) -> list[Progress]:
        """Where the samplers had got to; nothing if they must begin a warm-up."""
        return []

    def start(self, samplers: list[Any], is_warm: bool) -> None:
        """Note that all begin a phase."""

    def note(self, index: int, sampler: Sampler, done: int) -> None:
        """Called by a sampler's own thread, once its draws are stored."""

    def save_if_due(self) -> None: ...

    def save(self) -> None: ...


class Checkpoint(Keeper):
    def __init__(
        self, folder: Path, identity: Identity, settings: dict[str, Any], seed: int
    ) -> None:
        """Fills the identity's draws with those that the folder holds, and changes no file."""
        self._folder, self._identity, self._draws = folder, identity, identity.draws
        draws, nothing = identity.draws, np.zeros_like(identity.draws.done)
        header = {
            "format": FORMAT,
            "seed": seed,
            "settings": settings,
            "structure": identity.structure,
            "summaries": identity.summaries,
            "variables": list(draws.values),
            "length": 0,
            "checksum": 0,
            "plan": {},
            "attrs": {},
            "warnings": [],
        }
        self._fresh = json.loads(json.dumps(header))
        self._file = DrawsFile(folder / _DRAWS, draws.arrays)
        self._state = State(self._fresh, [], nothing, nothing, np.zeros(0), {})
        self._progress = list[Progress]()
        self._locate: Rowwise | None = None
        self._due, self._recorded, self._is_saved = 0.0, 0, False
        self._found = _read_state(folder)
        # A call that failed before its chains began leaves nothing to protect.
        if self._found and self._found.progress:
            self._load(self._found)

    @property
    def seed(self) -> Any:
        return self._state.header["seed"]

    @property
    def warnings(self) -> list[str]:
        return list(self._state.header["warnings"])

    @property
    def is_current(self) -> bool:
        """Whether no other run has saved since the folder was read."""
        states = _read_state(self._folder), self._found
        now, then = (x and (x.header["seed"], x.header["length"]) for x in states)
        return now == then

    def generator(self, key: int) -> int:
        return int(self._state.header.setdefault("generator", key))

    def resume(self, plan: Plan, samplers: list[Any]) -> list[Progress]:
        density, declared = plan.reduction.target.density, self._identity.declared
        values = density.traced_values.select(lambda x: {p.name: x[p.name] for p in declared})
        context = density.layout, values, declared
        self._locate = Rowwise(_place, context, plan.reduction.target.size, declared.size, 8, True)
        state, meaning = self._state, {"lifted": plan.lifted, "size": plan.reduction.target.size}
        fresh = [_shapes(x.snapshot) for x in samplers]
        is_valid = (
            state.header["plan"] == meaning
            and [_shapes(x.snapshot) for x in state.progress] == fresh
            and _are_close(self._places(state.progress), state.places)
        )
        before = state.header["warnings"] if state.done.any() else []
        warnings = list(dict.fromkeys([*before, *plan.warnings]))
        header = state.header | {"plan": meaning, "warnings": warnings}
        self._state = state._replace(header=header)
        self._progress = list(state.progress) if is_valid else []
        return list(self._progress)

    def start(self, samplers: list[Any], is_warm: bool) -> None:
        pairs = zip(samplers, self._state.done * is_warm, strict=False)
        self._progress = [Progress(sampler.snapshot, is_warm, done) for sampler, done in pairs]
        self._is_saved = False

    def note(self, index: int, sampler: Sampler, done: int) -> None:
        self._progress[index] = Progress(sampler.snapshot, self._progress[index].is_warm, done)
        self._is_saved = False

    def save_if_due(self) -> None:
        if time.monotonic() >= self._due:
            self.save()

    def save(self) -> None:
        if self._is_saved:
            return
        self._is_saved, progress, state = True, list(self._progress), self._state
        done = np.maximum(state.done, [x.done * x.is_warm for x in progress] or 0)
        try:
            with _explaining(self._folder):
                self._file.append(done // self._draws.thin)
            began = time.monotonic()
            state = self._advanced(state, progress, done) if progress else state
            with _explaining(self._folder):
                state.write(self._folder / _STATE)
        except BaseException:
            self._is_saved = False
            raise
        self._state = state
        self._due = time.monotonic() + max(_INTERVAL, _REST * (time.monotonic() - began))

    def _advanced(self, state: State, progress: list[Progress], done: np.ndarray) -> State:
        draws, identity = self._draws, self._identity
        header = state.header | {x: self._fresh[x] for x in ("format", "structure", "summaries")}
        header |= {"length": self._file.length, "checksum": self._file.checksum}
        pending = np.where(done > draws.iterations, state.pending, draws.pending(done))
        places, record, total = self._places(progress), state.record, int(done.sum())
        # A record stays true of the model, but the chains may have gone on to other regions.
        if not record or total > 2 * self._recorded or done.min() >= draws.iterations:
            picks = identity.picks(done // draws.thin)
            record = identity.record(identity.points(picks) if picks else places)
            self._recorded = total
        attrs = {name: x for name, x in draws.attrs.items() if name != "incomplete"}
        return State(header | {"attrs": attrs}, progress, done, pending, places, record)

    def _places(self, progress: list[Progress]) -> np.ndarray:
        assert self._locate is not None
        first = [x.snapshot["state"][0] for x in progress[: self._identity.count]]
        return self._locate(np.vstack(first)[: self._identity.count])

    def _load(self, state: State) -> None:
        header, draws, identity = state.header, self._draws, self._identity
        if other := next(_differences(header, self._fresh), None):
            raise _refusal(self._folder, f"belongs to a run with {other}")
        arrays = [draws.stats, draws.residuals, *(draws.values[x] for x in header["variables"])]
        self._file = DrawsFile(self._folder / _DRAWS, [*arrays, *draws.log_likelihood.values()])
        written = header["length"], header["checksum"]
        if not self._file.load(*written, state.done // draws.thin):
            if self._file.is_intact(*written):
                raise _refusal(self._folder, "belongs to a run with another model, of other shapes")
            raise _refusal(self._folder, f"is damaged: {_DRAWS} is not as it was written")
        if header["format"] == 1:
            snapshots = [x.snapshot for x in state.progress]
            other = migration.difference(header, identity, snapshots, state.done)
        else:
            other = identity.difference(state.record)
        if other:
            reason = f"belongs to a run with another model or other data: {other} differs"
            raise _refusal(self._folder, reason)
        self._state, self._is_saved, self._recorded = state, True, int(state.done.sum())
        draws.resume(state.done, state.pending)
        draws.attrs = dict(header["attrs"])


@contextmanager
def open_checkpoint(
    path: str | os.PathLike[str], identity: Identity, settings: dict[str, Any], seed: int
) -> Iterator[Checkpoint]:
    """Hold the folder for one run, and save when that ends, however it does.

    `settings` must be as they were. `seed` is used if the folder holds none. A run that has all
    the draws that are asked for is only read.
    """
    from filelock import FileLock, Timeout

    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise ModelError(f"`checkpoint` must be the path of a folder, not {path!r}.")
    folder = Path(path).expanduser().absolute()
    if folder.exists() and not folder.is_dir():
        raise ModelError(f"`checkpoint` must be a folder, and {folder} is a file.")
    checkpoint = Checkpoint(folder, identity, settings, seed)
    if identity.draws.is_full:
        yield checkpoint
        return
    lock, in_use = FileLock(folder / _LOCK), _refusal(folder, "is in use by another run")
    with _explaining(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise in_use from None
    try:
        if not checkpoint.is_current:
            raise in_use
        checkpoint.save()
        try:
            yield checkpoint
        finally:
            checkpoint.save()
    finally:
        lock.release()


def _read_state(folder: Path) -> State | None:
    try:
        if not (folder / _STATE).exists():
            if (folder / _DRAWS).exists():
                raise _refusal(folder, f"has a {_DRAWS} but no {_STATE}")
            return None
        if (version := State.format_of(folder / _STATE)) not in range(1, FORMAT + 1):
            raise _refusal(folder, f"has format {version}, which only a later coarea reads")
        state = State.read(folder / _STATE)
        return state._replace(header=migration.upgraded(state.header)) if version == 1 else state
    except CoareaError:
        raise
    except OSError as error:
        raise _refusal(folder, f"cannot be read: {error.strerror or error}") from error
    except BadZipFile, EOFError, LookupError, TypeError, ValueError, NotImplementedError:
        raise _refusal(folder, f"is damaged, or is not coarea's: {_STATE} cannot be read") from None


def _differences(stored: dict[str, Any], fresh: dict[str, Any]) -> Iterator[str]:
    """What one of two headers lacks is no difference."""

    def pairs(part: str) -> Iterator[tuple[str, Any, Any]]:
        return ((x, stored[part][x], y) for x, y in fresh[part].items() if x in stored[part])

    for name, old, new in pairs("structure"):
        if old != new:
            yield f"another model: its {name} differ"
    for name, old, new in pairs("settings"):
        if old != new:
            yield "another `init`" if name == "init" else f"{name}={old!r}, not {new!r}"
    for reason, old, new in pairs("summaries"):
        if not math.isclose(old, new, rel_tol=1e-11, abs_tol=1e-14):
            yield reason


def _shapes(snapshot: Snapshot) -> dict[str, list[tuple[int, ...]]]:
    return {name: list(map(np.shape, x)) for name, x in snapshot.items() if name != "window"}


def _are_close(first: np.ndarray, second: np.ndarray) -> bool:
    count = min(len(first), len(second))
    sizes = np.abs(first).max(axis=0)
    return count > 0 and bool((np.abs(first[:count] - second[:count]) <= 1e-8 * sizes).all())


def _place(context: tuple[Layout, Traced, Layout], position: Array) -> Array:
    layout, values, declared = context
    return declared.ravel(values(layout.unravel(position[: layout.size])))


def _refusal(folder: Path, reason: str) -> ModelError:
    return ModelError(
        f"The checkpoint in {folder} {reason}. It is left as it is. "
        "Give this run a folder of its own."
    )


@contextmanager
def _explaining(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CoareaError(
            f"The checkpoint in {folder} cannot be written: {error.strerror or error}. Its last "
            "good state is kept. Free some disk space, or correct the folder's permissions, and "
            "the same call goes on from there."
        ) from error
