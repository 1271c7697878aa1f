"""What the analyses cost beside `sample`, and what one component pays for the search.

python -m benchmarks.overheads
"""

import sys
import time
import warnings

from benchmarks.against_mici import time_process

NAMES = ("torus", "curve", "milk")
CALLS = ("sample", "compare", "check")


def run(call, name):
    import coarea
    from benchmarks.problems import PROBLEMS

    getattr(coarea, call)(PROBLEMS[name](), seed=1)


def search_seconds(name):
    """Of the pilot chains alone, and of the compiled `sample` call that includes them."""
    import coarea
    from benchmarks.problems import PROBLEMS

    def seconds(call, **options):
        began = time.perf_counter()
        for seed in range(1, 6):
            call(model, seed=seed, progress=False, **options)
        return (time.perf_counter() - began) / 5

    model = PROBLEMS[name]()
    seconds(coarea.sample)
    return seconds(coarea.prepare) - seconds(coarea.prepare, search=False), seconds(coarea.sample)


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
