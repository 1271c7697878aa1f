import warnings
from importlib import import_module

from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    """PyMC 5 imports ArviZ, whose first import of the day writes a file that workers race for."""
    if not hasattr(config, "workerinput") and config.getoption("numprocesses"):
        with warnings.catch_warnings(action="ignore"):
            import_module("arviz")
