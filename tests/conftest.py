import gc
import multiprocessing
from multiprocessing import context

import pytest
import torch
from hypothesis import settings

settings.register_profile("quick", derandomize=True, max_examples=50, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def set_seed_and_thread_count():
    torch.set_num_threads(1)
    torch.manual_seed(0)


def pytest_collection_finish():
    gc.freeze()  # or each full garbage collection would scan the objects of torch's import


def pytest_unconfigure():
    gc.unfreeze()  # or extension modules would report leaks at exit


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture
def preloaded_workers(monkeypatch):
    """Forks "spawn" processes from a server that has imported TorchRL, which saves seconds each.

    TorchRL still takes its "spawn" code path, and a worker still receives only pickled state.
    """
    multiprocessing.set_forkserver_preload(["pytest", "torch._dynamo", "gymnasium", "torchrl"])
    monkeypatch.setattr(context.SpawnProcess, "_Popen", vars(context.ForkServerProcess)["_Popen"])


@pytest.fixture
def local_ray(monkeypatch):
    """A Ray instance on the loopback address, whose workers can import the test helpers."""
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # keeps Ray on 127.0.0.1
    monkeypatch.setattr("socket.gethostname", lambda: "localhost")  # for TorchRL's weight sync
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("PYTHONPATH", __file__.removesuffix("conftest.py"))
    import ray

    ray_context = ray.init(
        address="local",
        num_cpus=4,
        include_dashboard=False,
        object_store_memory=200_000_000,
        _node_ip_address="127.0.0.1",
    )
    yield ray_context
    ray.shutdown()
