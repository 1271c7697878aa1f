"""The file of a checkpoint that is replaced, in a single step, at each save."""

import json
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from coarea.mcmc.chain import Snapshot
from coarea.model.program import Arrays
from coarea.sampling.draws_file import flush


class Progress(NamedTuple):
    """Of one chain, or of a whole batch."""

    snapshot: Snapshot
    is_warm: bool
    done: int
    """Iterations of warm-up; or of sampling, once it is warm."""


class State(NamedTuple):
    """All that a checkpoint holds but its draws."""

    header: dict[str, Any]
    progress: list[Progress]
    done: np.ndarray
    """How many iterations of each chain are stored."""
    pending: np.ndarray
    """The worst outcome since each chain's last draw."""
    places: np.ndarray
    """The values of the parameters at the positions of the first chains."""
    record: Arrays
    """What the model computes at some points."""

    @staticmethod
    def format_of(path: Path) -> int:
        with open(path, "rb") as file, np.load(file, allow_pickle=False) as stored:
            return int(json.loads(str(stored["header"]))["format"])

    @classmethod
    def read(cls, path: Path) -> Self:
        with open(path, "rb") as file, np.load(file, allow_pickle=False) as stored:
            arrays = dict(stored)
        header = json.loads(str(arrays.pop("header")))
        progress = [Progress({}, *x) for x in header.pop("progress")]
        record = {x: arrays.pop(f"record.{i}") for i, x in enumerate(header.pop("record", ()))}
        done, pending, places = (
            arrays.pop("done"),
            arrays.pop("pending"),
            arrays.pop("places", ()),
        )
        for key, array in arrays.items():
            index, name, _ = key.split(".")
            progress[int(index)].snapshot.setdefault(name, []).append(array)
        return cls(header, progress, done, pending, np.asarray(places), record)

    def write(self, path: Path) -> None:
        progress = [[x.is_warm, int(x.done)] for x in self.progress]
        arrays: dict[str, Any] = {
            "header": json.dumps(self.header | {"progress": progress, "record": list(self.record)}),
            "done": self.done,
            "pending": self.pending,
            "places": self.places,
            **{f"record.{index}": x for index, x in enumerate(self.record.values())},
        }
        for index, x in enumerate(self.progress):
            for name, group in x.snapshot.items():
                arrays |= {f"{index}.{name}.{place}": array for place, array in enumerate(group)}
        temporary = path.with_name(f"{path.name}.new")
        try:
            with open(temporary, "wb") as file:
                np.savez(file, **arrays)
                flush(file)
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
