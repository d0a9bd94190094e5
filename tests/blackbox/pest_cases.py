"""A two-parameter PEST data set that tests edit, and a reader that runs no model."""

from dataclasses import dataclass

import numpy as np
import torch

from zoapmc.blackbox.pest_files.control import PestControlFile
from zoapmc.blackbox.pest_files.observations import build_observation
from zoapmc.blackbox.pest_files.parameters import PestParameters
from zoapmc.blackbox.pest_files.prior import PestPrior
from zoapmc.jobs.job import parse_job
from zoapmc.problem.measurement import MeasurementSpec, Observation
from zoapmc.runs.assembly import open_problem

VERSION_1 = """\
pcf
* control data
restart estimation
2 3 1 0 2
1 1 single point 1 0 0
* parameter data
k1 none relative 2.0 -18.0 22.0 cond 1.0 0.0 1
k2 none relative 0.5 -7.5 8.5 cond 1.0 0.0 1
* observation groups
head
future
* observation data
h1 2.5 10.0 head
h2 1.5 5.0 head
h3 4.5 0.0 future
* model command line
sh model.sh
* model input/output
model.tpl model.in
model.ins model.out
"""
VERSION_2 = """\
pcf version=2
* control data keyword
pestmode estimation
* parameter data external
parameters.csv
* observation data external
observations.csv
* model command line
sh model.sh
* model input
model.tpl model.in
* model output
model.ins model.out
"""
FILES = {
    "parameters.csv": (
        "parnme,partrans,parchglim,parval1,parlbnd,parubnd,pargp,scale,offset,dercom\n"
        "k1,none,relative,2.0,-18,22,cond,1,0,1\n"
        "k2,none,relative,0.5,-7.5,8.5,cond,1,0,1\n"
    ),
    "observations.csv": "obsnme,obsval,weight,obgnme\nh1,2.5,10,head\nh2,1.5,5,head\nh3,4.5,0,future\n",
    "model.tpl": "ptf ~\n~ k1                 ~ ~ k2                 ~\n",
    "model.ins": "pif ~\nl1 !h1! !h2! !h3!\n",
    "model.sh": """awk '{printf "%.9g %.9g %.9g\\n", $1+$2, $1-$2, 2*$1+$2}' model.in > model.out\n""",
}


def write_data_set(directory, control=VERSION_1, files=()):
    """Write the data set, with the contents in `files` by name, and return the control file's path."""
    for name, content in (FILES | {"model.pst": control} | dict(files)).items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return directory / "model.pst"


def add_columns(name, header, *rows):
    """Return the table `name` of `FILES`, with `header` and `rows` appended to its lines."""
    lines = zip(FILES[name].splitlines(), (header, *rows), strict=True)
    return {name: "".join(f"{line},{cells}\n" for line, cells in lines)}


@dataclass
class DataSet:
    control: PestControlFile
    parameters: PestParameters
    observation: Observation
    bounds: np.ndarray
    mean: np.ndarray
    covariance: np.ndarray

    @property
    def std(self):
        return np.sqrt(self.covariance.diagonal())


def read_data_set(path, job_prior=None, **measurement_keys):
    """Read the control file at `path`. The prior's moments precede truncation."""
    control = PestControlFile(path)
    parameters = PestParameters(control)
    observation = build_observation(control, MeasurementSpec(**measurement_keys))
    prior = PestPrior(control, parameters)
    bounds, spec = np.stack(prior.compute_bounds()), prior.select_prior(job_prior, (len(parameters.names),))
    if spec.type == "ensemble":
        mean, covariance = spec.file.read().mean(0), np.cov(spec.file.read().T)
    else:
        mean = spec.mean.read()
        covariance = spec.covariance.read() if spec.type == "gaussian" else np.diag(spec.std.read() ** 2)
    return DataSet(control, parameters, observation, bounds, mean, covariance)


def make_job(path, **sections):
    return parse_job({"simulator": {"type": "pest", "control": path.name}, **sections}, path.parent)


def open_pest_problem(path, **sections):
    return open_problem(make_job(path, **sections), torch.device("cpu"))
