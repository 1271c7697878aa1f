"""Keep a run's progress in a folder, in the format that docs/long-runs.md describes.

Draws are appended to one file. The state then replaces the last one in a single step, and says
how much of that file counts. So wherever a run is killed, the folder holds a whole checkpoint.
"""

import json
import os
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, Protocol
from zipfile import BadZipFile

import numpy as np

from coarea.errors import CoareaError, ModelError
from coarea.mcmc.chain import Snapshot
from coarea.sampling.draws import Draws

FORMAT = 1
_STATE, _NEXT_STATE, _DRAWS, _LOCK = "state.npz", "state.npz.new", "draws.bin", "lock"
# Saves are at least this many seconds apart, and this many times what a state takes to write.
_INTERVAL, _REST = 1.0, 100


class Sampler(Protocol):
    @property
    def snapshot(self) -> Snapshot: ...


class Progress(NamedTuple):
    """Of one chain, or of a whole batch."""

    snapshot: Snapshot
    is_warm: bool
    done: int
    """Iterations of warm-up; or of sampling, once it is warm."""


class Keeper:
    """Stands in for a checkpoint where there is none."""

    def resume(self, plan: dict[str, Any]) -> list[Progress]:
        """Where the samplers had got to. `plan` says what their coordinates mean."""
        return []

    def start(self, samplers: list[Any], is_warm: bool) -> None:
        """Note that all begin a phase."""

    def note(self, index: int, sampler: Sampler, done: int) -> None:
        """Called by a sampler's own thread, once its draws are stored."""

    def save_if_due(self) -> None: ...

    def save(self) -> None: ...


class _Written(NamedTuple):
    """What the file of draws holds."""

    length: int
    checksum: int
    counts: np.ndarray


class Checkpoint(Keeper):
    def __init__(self, folder: Path, identity: dict[str, Any], seed: int, draws: Draws) -> None:
        """Fills `draws` with those that the folder holds."""
        self._folder, self._draws, self._progress = folder, draws, list[Progress]()
        self._header = {"format": FORMAT, "identity": identity, "seed": seed, "plan": None}
        self._written = _Written(0, 0, np.zeros_like(draws.done))
        self._due, self._is_saved = 0.0, False
        if stored := _read_state(folder, identity):
            self._load(*stored)

    @property
    def seed(self) -> Any:
        return self._header["seed"]

    def resume(self, plan: dict[str, Any]) -> list[Progress]:
        if self._progress and plan != self._header["plan"]:
            raise _refusal(self._folder, f"was sampled as {self._header['plan']}, not as {plan}")
        self._header["plan"] = plan
        return list(self._progress)

    def start(self, samplers: list[Any], is_warm: bool) -> None:
        self._progress = [Progress(sampler.snapshot, is_warm, 0) for sampler in samplers]

    def note(self, index: int, sampler: Sampler, done: int) -> None:
        self._progress[index] = Progress(sampler.snapshot, self._progress[index].is_warm, done)
        self._is_saved = False

    def save_if_due(self) -> None:
        if time.monotonic() >= self._due:
            self.save()

    def save(self) -> None:
        if self._is_saved:
            return
        self._is_saved, progress = True, list(self._progress)
        done = np.zeros_like(self._draws.done) + ([x.done * x.is_warm for x in progress] or 0)
        try:
            with _explaining(self._folder):
                self._append(done // self._draws.thin)
                began = time.monotonic()
                self._replace_state(progress, done)
        except BaseException:
            self._is_saved = False
            raise
        self._due = time.monotonic() + max(_INTERVAL, _REST * (time.monotonic() - began))

    def _append(self, counts: np.ndarray) -> None:
        length, checksum, before = self._written
        if (counts == before).all():
            return
        with open(self._folder / _DRAWS, "ab") as file:
            file.truncate(length)
            for block in (counts, *self._blocks(before, counts)):
                length += file.write(block.data)
                checksum = zlib.crc32(block.data, checksum)
            _flush(file)
        self._written = _Written(length, checksum, counts)

    def _replace_state(self, progress: list[Progress], done: np.ndarray) -> None:
        header = self._header | {
            "length": self._written.length,
            "checksum": self._written.checksum,
            "progress": [[x.is_warm, x.done] for x in progress],
        }
        arrays: dict[str, Any] = {
            f"{index}.{name}.{place}": array
            for index, x in enumerate(progress)
            for name, group in x.snapshot.items()
            for place, array in enumerate(group)
        }
        pending, temporary = self._draws.pending(done), self._folder / _NEXT_STATE
        try:
            with open(temporary, "wb") as file:
                np.savez(file, header=json.dumps(header), done=done, pending=pending, **arrays)
                _flush(file)
            temporary.replace(self._folder / _STATE)
        finally:
            temporary.unlink(missing_ok=True)

    def _load(self, header: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
        self._header, self._is_saved = header, True
        self._progress = [Progress({}, *x) for x in header["progress"]]
        done, pending = arrays.pop("done"), arrays.pop("pending")
        for key, array in arrays.items():
            index, name, _ = key.split(".")
            self._progress[int(index)].snapshot.setdefault(name, []).append(array)
        if header["length"]:
            with suppress(FileNotFoundError):
                self._load_draws(header["length"])
        if self._written[:2] != (header["length"], header["checksum"]):
            raise _refusal(self._folder, f"is damaged: {_DRAWS} is not as it was written")
        self._draws.resume(done, pending)

    def _load_draws(self, length: int) -> None:
        """What is not as it was written shows in the length or in the checksum."""
        checksum, before = 0, self._written.counts
        with open(self._folder / _DRAWS, "rb") as file:
            while file.tell() < length and file.readinto((counts := before.copy()).data):
                checksum = zlib.crc32(counts.data, checksum)
                for block in self._blocks(before, counts):
                    file.readinto(block.data)
                    checksum = zlib.crc32(block.data, checksum)
                before = counts
            self._written = _Written(file.tell(), checksum, before)

    def _blocks(self, starts: np.ndarray, ends: np.ndarray) -> Iterator[np.ndarray]:
        """Views of each chain's draws from its start to its end."""
        for array in self._draws.arrays:
            blocks = (x[start:end] for x, start, end in zip(array, starts, ends, strict=True))
            yield from (block for block in blocks if block.size)


@contextmanager
def open_checkpoint(
    path: str | os.PathLike[str], identity: dict[str, Any], seed: int, draws: Draws
) -> Iterator[Checkpoint]:
    """Hold the folder for one run, and save when that ends, however it does.

    `identity` is all that decides the draws. `seed` is used if the folder holds none.
    """
    from filelock import FileLock, Timeout

    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise ModelError(f"`checkpoint` must be the path of a folder, not {path!r}.")
    folder, identity = Path(path).expanduser().absolute(), json.loads(json.dumps(identity))
    if folder.exists() and not folder.is_dir():
        raise ModelError(f"`checkpoint` must be a folder, and {folder} is a file.")
    lock = FileLock(folder / _LOCK)
    with _explaining(folder):
        _read_state(folder, identity)  # Before the lock, so that a refusal touches nothing.
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise _refusal(folder, "is in use by another run") from None
    try:
        checkpoint = Checkpoint(folder, identity, seed, draws)
        checkpoint.save()
        try:
            yield checkpoint
        finally:
            checkpoint.save()
    finally:
        lock.release()


def _read_state(
    folder: Path, identity: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, np.ndarray]] | None:
    if not (folder / _STATE).exists():
        if (folder / _DRAWS).exists():
            raise _refusal(folder, f"has a {_DRAWS} but no {_STATE}")
        return None
    try:
        with open(folder / _STATE, "rb") as file, np.load(file, allow_pickle=False) as stored:
            arrays = dict(stored)
        header = json.loads(str(arrays.pop("header")))
        if (version := header["format"]) == FORMAT:
            differences = [x for x in identity if identity[x] != header["identity"][x]]
    except BadZipFile, EOFError, KeyError, TypeError, ValueError, NotImplementedError:
        raise _refusal(folder, f"is damaged, or is not coarea's: {_STATE} cannot be read") from None
    if version != FORMAT:
        raise _refusal(folder, f"has format {version}, and this coarea reads format {FORMAT}")
    for name in differences:
        stored = f"{name}={header['identity'][name]!r}, not {identity[name]!r}"
        other = {"model": "another model", "data": "other data", "init": "another `init`"}
        raise _refusal(folder, f"belongs to a run with {other.get(name, stored)}")
    return header, arrays


def _flush(file: Any) -> None:
    file.flush()
    os.fsync(file.fileno())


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
