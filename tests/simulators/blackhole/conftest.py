import numpy as np
import pytest

from zoapmc.jobs.examples import get_example_directory


@pytest.fixture(scope="session")
def example_file():
    return get_example_directory("blackhole") / "observation.csv"


@pytest.fixture(scope="session")
def truth():
    return np.load(get_example_directory("blackhole") / "truth.npy").astype(float)


@pytest.fixture(scope="session")
def build_telescope(build_simulator, example_file):
    def build_telescope(*files, **keys):
        return build_simulator(
            "blackhole", *(files or [example_file]), **({"field_of_view_uas": 128, "flux_jy": 0.6} | keys)
        )

    return build_telescope


@pytest.fixture(scope="session")
def make_gaussian():
    """Return a function that makes a unit-flux Gaussian on the 128 µas field. Its arguments are in µas."""
    axis = (31.5 - np.arange(64)) * 2

    def make_gaussian(east=0, north=0, std=5):
        image = np.exp(-((axis - east) ** 2 + (axis[:, None] - north) ** 2) / (2 * std**2))
        return image / image.sum()

    return make_gaussian
