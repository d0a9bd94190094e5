"""BART's `pics`, as the peer of the MRI benchmarks. `bart` must be on the path."""

import subprocess
import tempfile
from pathlib import Path

import numpy as np

from zoapmc.formats.arrays import read_array, write_array
from zoapmc_simulators.mri.fourier import to_kspace

REGULARIZATION_WEIGHTS = (0.0001, 0.0003, 0.001, 0.003, 0.005, 0.01, 0.03)


def run_pics(kspace, quick, flags=""):
    """Yield each wavelet and TV regulariser with its coil images, for `kspace` (coils, rows, columns)."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)

        def run_bart(command):
            subprocess.run(["bart", *command.split()], cwd=directory, check=True, capture_output=True)

        write_array(directory / "k.cfl", np.moveaxis(kspace, 0, 2)[:, :, None])
        run_bart("ecalib -m1 k maps" if len(kspace) > 1 else "ones 2 {} {} maps".format(*kspace.shape[1:]))
        maps = np.moveaxis(read_array(directory / "maps.cfl", (*kspace.shape[1:], len(kspace))), 2, 0)
        for regularizer in [
            f"{kind}:3:0:{w}"
            for kind in "WT"
            for w in (REGULARIZATION_WEIGHTS[3:4] if quick else REGULARIZATION_WEIGHTS)
        ]:
            run_bart(f"pics -S -i 100 {flags} -R {regularizer} k maps x")
            images = maps * read_array(directory / "x.cfl")
            # BART's centred FFT differs from NumPy's by a sign, for sides that 4 does not divide.
            yield regularizer, images * np.sign(np.vdot(to_kspace(images), kspace).real)
