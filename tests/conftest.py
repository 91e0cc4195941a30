"""Most tests fork the runtime's process. Those marked `launches` start it as a user's call does."""

import atexit
import gc

import pytest

from benchmarks._forked import fork_runtimes
from onnxfix._verify import child

LAUNCH = child._launch


@pytest.fixture(autouse=True, scope="module")
def launcher(request):
    child._launch = LAUNCH
    if not request.node.get_closest_marker("launches"):
        fork_runtimes()


def pytest_collection_finish():
    """Keep the collector from scanning torch and the collected tests again and again."""
    gc.freeze()
    atexit.register(gc.unfreeze)  # or onnxsim reports its frozen objects as leaks
    gc.set_threshold(50_000, 10, 10)
