import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data_directory():
    directory = os.environ.get("ZOAPMC_DATA")
    if not directory or not Path(directory).is_dir():
        pytest.skip("ZOAPMC_DATA does not name a directory of real data")
    return Path(directory)


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    return torch.device(request.param)
