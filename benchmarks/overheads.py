"""What the analyses cost beside `sample`, and what a connected set pays for the search for pieces.

python -m benchmarks.overheads
"""

import sys
import time
import warnings
from unittest import mock

from benchmarks.against_mici import time_process

NAMES = ("torus", "curve", "milk")
CALLS = ("sample", "compare", "check")


def run(call, name):
    import coarea
    from benchmarks.problems import PROBLEMS

    getattr(coarea, call)(PROBLEMS[name](), seed=1)


def search_seconds(name):
    """Of the search for pieces alone, and of the compiled `sample` call that includes it."""
    from coarea.sampling.pieces import Pieces

    import coarea
    from benchmarks.problems import PROBLEMS
    from coarea.sampling import run

    searches, totals = [], []

    def timed(*arguments):
        began = time.perf_counter()
        pieces = Pieces(*arguments)
        searches.append(time.perf_counter() - began)
        return pieces

    model = PROBLEMS[name]()
    with mock.patch.object(run, "Pieces", timed):
        for seed in range(6):
            began = time.perf_counter()
            coarea.sample(model, seed=seed, progress=False)
            totals.append(time.perf_counter() - began)
    return sum(searches[1:]) / 5, sum(totals[1:]) / 5


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if sys.argv[1:]:
        run(*sys.argv[1:])
    else:
        print("| problem | `sample`, s | `compare` | `check` | compiled `sample`, s | search |")
        print("|---|--:|--:|--:|--:|--:|")
        for name in NAMES:
            first, *others = (time_process("-m", "benchmarks.overheads", x, name)[0] for x in CALLS)
            search, second = search_seconds(name)
            ratios = " | ".join(f"{seconds / first:.1f}" for seconds in others)
            print(f"| {name} | {first:.1f} | {ratios} | {second:.2f} | {search / second:.0%} |")
