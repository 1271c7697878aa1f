"""Check that JAX can do coarea's work in this process, and say at once why if it cannot."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import jax

from coarea.errors import CoareaError

# For each of JAX's settings, the values that work, the usual one first, and why others do not.
_SETTINGS: dict[str, tuple[tuple[Any, ...], str]] = {
    "enable_x64": ((True,), "needs float64 to stay on a constraint"),
    "numpy_rank_promotion": (("allow", "warn"), "broadcasts arrays of different ranks"),
    "numpy_dtype_promotion": (("standard",), "mixes booleans, integers and reals"),
    "disable_jit": ((False,), "compiles its samplers"),
}
_compiled_in: set[int] = set()


def check_process() -> None:
    """Raise a `CoareaError` if a setting of JAX, or a fork, would break or hang a computation."""
    for name, (allowed, reason) in _SETTINGS.items():
        # A `with` block reaches only its own thread, and the chains run on others.
        here = getattr(jax.config, f"jax_{name}")
        elsewhere = getattr(getattr(jax, name), "get_global", None)
        for value in here, elsewhere() if elsewhere else here:
            if value not in allowed:
                raise CoareaError(
                    f"JAX has jax_{name}={value!r}, but coarea {reason}. Call "
                    f"jax.config.update('jax_{name}', {allowed[0]!r}) first, and use coarea "
                    f"outside of any `with jax.{name}(...)`."
                )
    if _compiled_in - {os.getpid()} or _has_lost_threads(os.getpid()):
        raise CoareaError(
            "This process was forked from one in which JAX had already run. JAX's threads do not "
            "survive a fork, so it would hang. Start processes with "
            "multiprocessing.get_context('spawn') or 'forkserver', or use threads."
        )


def note_compilation() -> None:
    """Record that JAX runs in this process, for any that is forked from it."""
    _compiled_in.add(os.getpid())


@cache
def _has_lost_threads(process: int) -> bool:
    """Whether JAX counts as started here, though only the parent has its threads.

    This sees the user's own use of JAX too, but only on Linux.
    """
    if not _runs_xla(_threads(os.getppid())):
        return False
    before = _threads(process)
    jax.devices("cpu")
    after = _threads(process)
    return bool(after) and after.keys() <= before.keys() and not _runs_xla(after)


def _threads(process: int) -> dict[str, bytes]:
    """The name of each thread, by its number; nothing where the system does not tell."""
    threads = {}
    with suppress(OSError):
        for folder in Path(f"/proc/{process}/task").iterdir():
            with suppress(OSError):  # It has just ended.
                threads[folder.name] = (folder / "comm").read_bytes()
    return threads


def _runs_xla(threads: dict[str, bytes]) -> bool:
    return any(b"XLA" in name for name in threads.values())
