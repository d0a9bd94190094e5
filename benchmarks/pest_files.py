"""What writing and reading the files of the Freyberg PEST benchmark costs for each run.

python benchmarks/pest_files.py CHECKOUT_OF_usgs/pestpp

Needs mf6 on PATH, for one run whose listing is then read. The numbers read are compared with pyEMU's.
"""

import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pyemu
import torch

from zoapmc.blackbox.pest import PestSpec
from zoapmc.blackbox.pest_files.control import PestControlFile
from zoapmc.blackbox.pest_files.interface import ModelInterface
from zoapmc.blackbox.pest_files.parameters import PestParameters
from zoapmc.blackbox.runner import OutputRequirements
from zoapmc.blackbox.simulator import SimulatorContext

REPEAT_COUNT = 20


def measure_milliseconds(action):
    """Return the median CPU time of `action`, including system time."""
    times = []
    for _ in range(REPEAT_COUNT):
        start = time.process_time()
        action()
        times.append(time.process_time() - start)
    return 1e3 * float(np.median(times))


def main(checkout):
    path = Path(checkout).absolute() / "benchmarks/mf6_freyberg/template/freyberg6_run.pst"
    control = PestControlFile(path)
    start = PestParameters(control).adjustable.get_numbers("parval1")
    rows = {"x": start * np.random.default_rng(0).lognormal(0, 0.1, (1, len(start)))}
    context = SimulatorContext({"x": start.shape}, torch.device("cpu"), path.parent)
    with (
        tempfile.TemporaryDirectory() as name,
        closing(PestSpec(type="pest", control=path).create_runner(context)) as runner,
    ):
        run_directory = Path(name, "run")

        def write_deck():
            shutil.rmtree(run_directory, ignore_errors=True)
            run_directory.mkdir()
            runner.deck.write(run_directory, rows, seed=1)

        writing = measure_milliseconds(write_deck)
        solver = run_directory / "freyberg6.ims"  # Current MODFLOW has renamed these keywords.
        solver.write_text(solver.read_text().replace("_HCLOSE", "_DVCLOSE"))
        subprocess.run(["mf6"], cwd=run_directory, check=True, stdout=subprocess.DEVNULL)
        expected = OutputRequirements((len(control.observations),), None, None)
        reading = measure_milliseconds(lambda: runner.outputs.read(run_directory, expected))
        pyemu_values = {}
        for _, instructions, output in ModelInterface(control).outputs:
            table = pyemu.pst_utils.InstructionFile(str(path.parent / instructions)).read_output_file(
                str(run_directory / output)
            )
            pyemu_values |= table.obsval.to_dict()
        is_equal = runner.outputs.read(run_directory, expected).tolist() == [
            pyemu_values[n] for n in control.observations.names
        ]
    print(
        f"{len(start):,} parameters and {len(pyemu_values):,} observations; "
        f"the same numbers as pyEMU's: {is_equal}"
    )
    print(f"CPU ms a run: {writing:.1f} to clear, copy and write the directory, and {reading:.1f} to read")


if __name__ == "__main__":
    main(*sys.argv[1:])
