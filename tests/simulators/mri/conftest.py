import numpy as np
import pytest

from zoapmc.jobs.examples import get_example_directory


@pytest.fixture(scope="session")
def brain_image():
    return np.load(get_example_directory("mri") / "truth.npy").astype(float)
