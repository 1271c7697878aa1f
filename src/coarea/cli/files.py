"""Write output whole or not at all, and over nothing unasked."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from coarea.errors import CoareaError


class Output:
    """Files in one folder. They are checked now, so that no long run ends with nowhere to go."""

    def __init__(self, paths: list[Path], force: bool) -> None:
        self.paths, self._force = paths, force
        for path in paths:
            if path.is_dir():
                raise CoareaError(f"{path} is a folder. Give the name of a file.")
            if os.path.lexists(path) and not force:
                raise CoareaError(f"{path} exists. Choose another name, or pass --force.")
        with self._scratch():
            pass

    @contextmanager
    def staged(self) -> Iterator[list[Path]]:
        """Paths to write to. The files take their places only if all were written."""
        with self._scratch() as folder:
            staged = [folder / path.name for path in self.paths]
            yield staged
            for path in staged:
                with path.open("r+b") as file:
                    os.fsync(file.fileno())
            taken = [path for path in self.paths if os.path.lexists(path) and not self._force]
            if taken:
                kept = folder.rename(folder.with_name(folder.name.lstrip(".")))
                raise CoareaError(
                    f"{taken[0]} appeared during the run, so the output is in {kept}."
                )
            for written, path in zip(staged, self.paths, strict=True):
                written.replace(path)

    @contextmanager
    def _scratch(self) -> Iterator[Path]:
        """Beside the output, since only a rename within one file system is atomic."""
        try:
            with TemporaryDirectory(prefix=".coarea-", dir=self.paths[0].parent) as folder:
                yield Path(folder)
        except OSError as error:
            raise CoareaError(f"Cannot write {self.paths[0]}: {error.strerror or error}.") from None
