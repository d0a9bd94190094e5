"""Which PEST control files under some directories are read, and why each of the others is refused.

python benchmarks/pest_corpus.py CHECKOUT_OF_usgs/pestpp CHECKOUT_OF_pypest/pyemu

No model is run. A file is read in two stages: its parameters, observations and prior, and then its templates
and instruction files, which most test files in those repositories lack.
"""

import re
import sys
from collections import Counter
from contextlib import closing
from pathlib import Path

import torch

from zoapmc.blackbox.pest import PestSpec
from zoapmc.blackbox.pest_files.control import PestControlFile
from zoapmc.blackbox.pest_files.observations import build_observation
from zoapmc.blackbox.pest_files.parameters import PestParameters
from zoapmc.blackbox.pest_files.prior import PestPrior
from zoapmc.blackbox.simulator import SimulatorContext
from zoapmc.errors import JobError
from zoapmc.problem.measurement import MeasurementSpec


def read_data_set(path):
    """Return the last stage that the control file at `path` reached, and its error or None."""
    stage = "refused"
    try:
        control = PestControlFile(path)
        parameters = PestParameters(control)
        build_observation(control, MeasurementSpec())
        prior, shape = PestPrior(control, parameters), (len(parameters.names),)
        prior.compute_bounds()
        prior.select_prior(None, shape)
        stage = "read, but not its model interface"
        context = SimulatorContext({"x": shape}, torch.device("cpu"), path.parent)
        with closing(PestSpec(type="pest", control=path).create_runner(context)):
            return "read whole", None
    except JobError as error:
        return stage, str(error)


def get_cause(message):
    """Return `message` without its file, line and names."""
    message = re.sub(r"^.*?(, line \d+)?: | \(and [\d,]+ more\)", "", message)
    return re.sub(r"(?<!\w)'[^']*'|(?<=names )\S+(?=, which)", "X", message)


def main(*directories):
    counts = Counter()
    for path in sorted(
        path for name in directories for path in Path(name).absolute().rglob("*.[pP][sS][tT]")
    ):
        stage, message = read_data_set(path)
        print(f"{path}: {stage}", *[message] * bool(message), sep="\n    ")
        counts[stage, get_cause(message or "")] += 1
    for (stage, cause), count in sorted(counts.items()):
        print(f"{count:4} {stage}: {cause}".removesuffix(": "))


if __name__ == "__main__":
    main(*sys.argv[1:])
