"""The module of a user's function, and the lifetime of the child process that imports it."""

import random
import sys

from tests.blackbox.programs import build_simulator, evaluate_rows, make_indexed_rows
from zoapmc.blackbox.function import load_function

GROWING_MODEL = """
import os
import loky.process_executor
import numpy as np

loky.process_executor._MEMORY_LEAK_CHECK_DELAY = 0
cache = []

def forward(x):
    cache.append(cache[0] if cache else np.ones(40_000_000))
    return np.array([os.getpid(), len(cache)])
"""


def test_a_file_is_imported_under_its_own_name_with_its_own_helpers(tmp_path):
    for gain in (1, 2):
        (directory := tmp_path / str(gain)).mkdir()
        (directory / "gain_helper.py").write_text(f"GAIN = {gain}")
        (directory / "gain_model.py").write_text(
            "from gain_helper import GAIN\ndef forward(x): return GAIN * x"
        )
        function = load_function(f"{directory}/gain_model.py:forward", directory)
        assert (function.__module__, function(1)) == ("gain_model", gain)
        assert sys.modules["gain_model"].forward is function


def test_a_file_does_not_replace_an_imported_module_of_its_name(tmp_path):
    (tmp_path / "random.py").write_text("def forward(x): return 2 * x")
    assert load_function(f"{tmp_path}/random.py:forward", tmp_path)(1) == 2
    assert sys.modules["random"] is random
    sys.path.remove(str(tmp_path))


def test_a_child_process_that_grows_by_320_megabytes_is_kept(tmp_path):
    (tmp_path / "model.py").write_text(GROWING_MODEL)
    with build_simulator(
        tmp_path, {"type": "python", "function": "model.py:forward", "workers": 1}
    ) as simulator:
        pids, call_counts = evaluate_rows(simulator, make_indexed_rows(3)).outputs.T.tolist()
    assert (len(set(pids)), call_counts) == (1, [1, 2, 3])
