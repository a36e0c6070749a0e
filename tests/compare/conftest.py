import warnings

import pytest


@pytest.fixture(autouse=True)
def _fork_beside_idle_threads():
    """Earlier tests leave Trio's idle worker threads in this process, and Python warns of any thread."""
    warnings.filterwarnings("ignore", r".*use of fork\(\)", DeprecationWarning)
