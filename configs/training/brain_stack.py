"""Write the stack that brain.yaml trains on.

SLICES is an HDF5 file with `images` (N, 256, 256; uint8) and, for each, `subject`, `has_skull` and `is_test`.
"""

from pathlib import Path

import click
import h5py
import numpy as np

VALIDATION_SUBJECTS = [b"ljubljana-ms-patient09", b"ds002748-sub-21", b"ds002748-sub-42"]
WHOLE_HEAD_FRACTION = 0.4


@click.command(help=__doc__)
@click.argument("slices", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("output", type=click.Path(dir_okay=False, path_type=Path))
def main(slices: Path, output: Path) -> None:
    with h5py.File(slices) as file:
        is_usable = ~file["is_test"][:]
        images, subjects, has_skull = (file[key][:][is_usable] for key in ("images", "subject", "has_skull"))
    is_validation = np.isin(subjects, VALIDATION_SUBJECTS)
    has_skull = has_skull[~is_validation]
    output.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(output, "w-") as file:
        file["fields"] = images[~is_validation] / np.float32(255)
        file["weights"] = np.where(
            has_skull, WHOLE_HEAD_FRACTION / has_skull.sum(), (1 - WHOLE_HEAD_FRACTION) / (~has_skull).sum()
        )
        file["validation"] = images[is_validation] / np.float32(255)


if __name__ == "__main__":
    main()
