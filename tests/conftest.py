import gc
import os

# Set before torch and the Hub client load. Tests run side by side, and none may reach the network.
os.environ |= {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_XET": "1", "ORT_DISABLE_TELEMETRY": "1"}
# The loopback Hub needs only the client's default timeout, and a very long one overflows in its sockets.
os.environ.pop("HF_HUB_ETAG_TIMEOUT", None)

import pytest


def pytest_collection_finish():
    gc.freeze()  # Every run collects garbage, which would take 0.3 s to visit the libraries' objects.


def pytest_unconfigure():
    gc.unfreeze()  # Extension modules would report the frozen objects as leaks.


@pytest.fixture(scope="session")
def backbone(tmp_path_factory):
    import tiny

    return tiny.save_backbone(tmp_path_factory.mktemp("backbone"))


@pytest.fixture(scope="session")
def reviews(tmp_path_factory):
    import toy_data

    return toy_data.write_csv(tmp_path_factory.mktemp("data") / "reviews.csv", toy_data.reviews(120))


@pytest.fixture(scope="session")
def glue_dir(tmp_path_factory):
    import toy_data

    return toy_data.write_glue(tmp_path_factory.mktemp("glue"))


@pytest.fixture
def train(backbone, tmp_path):
    """`maxpoolbert.train` on the tiny backbone, for a few steps unless told otherwise."""
    import maxpoolbert

    def run(data=None, **flags):
        defaults = {"model_name_or_path": backbone, "output_dir": tmp_path / "out", "max_steps": 4, "bf16": False}
        return maxpoolbert.train(data, **defaults | {"disable_tqdm": True} | flags)

    return run
