"""A progress bar in terminals and notebooks; nothing in a pipe."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol


class Report(Protocol):
    def __call__(self, phase: str, count: int, budget: float | None = None) -> None:
        """Note so many more iterations; or that a search has spent so much of its `budget`."""


def silent(phase: str, count: int, budget: float | None = None) -> None:
    """Report nothing."""


@contextmanager
def progress_bar(show: bool | None, total: int) -> Iterator[Report]:
    """For a job of `total` iterations. A search before them has a bar of its own."""
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    if not (console.is_terminal or console.is_jupyter if show is None else show):
        yield silent
        return

    with progress.Progress(
        progress.TextColumn("{task.description:<10}"),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=console,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as bar:
        search, task = (
            bar.add_task("Compiling", total=None),
            bar.add_task("", total=total, visible=False),
        )

        def report(phase: str, count: int, budget: float | None = None) -> None:
            if budget is None:
                bar.update(search, visible=False)
                bar.update(task, description=phase, advance=count, visible=True)
            else:
                bar.update(search, description=phase, completed=count, total=int(budget))

        yield report
        bar.update(search, visible=False)
