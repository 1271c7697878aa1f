"""The file of a checkpoint to which draws are only ever appended."""

import os
import zlib
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

_BLOCK = 2**24


class DrawsFile:
    """A record for each save: every chain's count so far, and then each array's new draws."""

    def __init__(self, path: Path, arrays: list[np.ndarray]) -> None:
        """The first two axes of the `arrays` are the chain and the draw."""
        self._path, self._arrays = path, arrays
        self.length, self.checksum = 0, 0
        self._counts = np.zeros(len(arrays[0]), np.int64)

    def append(self, counts: np.ndarray) -> None:
        """Write each chain's draws up to its count, over whatever a killed run left at the end."""
        length, checksum, counts = self.length, self.checksum, counts.astype(np.int64)
        if (counts == self._counts).all():
            return
        with open(self._path, "ab") as file:
            file.truncate(length)
            blocks = (
                chain[start:end]
                for array in self._arrays
                for chain, start, end in zip(array, self._counts, counts, strict=True)
            )
            for block in (counts, *(x for x in blocks if x.size)):
                length += file.write(block.data)
                checksum = zlib.crc32(block.data, checksum)
            flush(file)
        self.length, self.checksum, self._counts = length, checksum, counts

    def load(self, length: int, checksum: int, counts: np.ndarray) -> bool:
        """Fill the arrays as far as they reach. Returns whether the file is as described."""
        if length and self._path.exists():
            with open(self._path, "rb") as file:
                while file.tell() < length and self._read_record(file, counts):
                    self.length = file.tell()
        return (self.length, self.checksum) == (length, checksum) and (self._counts == counts).all()

    def is_intact(self, length: int, checksum: int) -> bool:
        """Whether the bytes are those that were written, whatever arrays they hold."""
        if not self._path.exists():
            return not length
        with open(self._path, "rb") as file:
            return _skip(file, length, 0) == checksum and file.tell() == length

    def _read_record(self, file: BinaryIO, most: np.ndarray) -> bool:
        counts = np.full_like(self._counts, -1)
        self._read(file, counts)
        if not ((self._counts <= counts) & (counts <= most)).all():
            return False
        for array in self._arrays:
            for chain, start, end in zip(array, self._counts, counts, strict=True):
                self._read(file, block := chain[start:end])
                beyond = int(end - start - len(block)) * chain[0].nbytes
                self.checksum = _skip(file, beyond, self.checksum)
        self._counts = counts
        return True

    def _read(self, file: Any, block: np.ndarray) -> None:
        if block.size:
            file.readinto(block.data)
            self.checksum = zlib.crc32(block.data, self.checksum)


def flush(file: Any) -> None:
    file.flush()
    os.fsync(file.fileno())


def _skip(file: BinaryIO, length: int, checksum: int) -> int:
    """Read past so many bytes. Returns the checksum with them."""
    for start in range(0, length, _BLOCK):
        checksum = zlib.crc32(file.read(min(length - start, _BLOCK)), checksum)
    return checksum
