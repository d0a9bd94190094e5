"""A job's measurement files as one table."""

from dataclasses import replace

import numpy as np

from zoapmc.errors import JobError
from zoapmc.formats.arrays import ArrayFile, wrap_file_errors

from . import table, uvfits
from .visibilities import Visibilities


def read_visibilities(sources: list[ArrayFile]) -> tuple[Visibilities, np.ndarray]:
    """Return the cleaned rows of `sources`, and the right ascension and declination (0 if not given)."""
    tables: list[Visibilities] = []
    position: dict[str, float] = {}
    for source in sources:
        with wrap_file_errors("read", source):
            if source != ArrayFile(file=source.file, encoding=source.encoding):
                raise ValueError("a file of visibilities takes no key but 'encoding'")
            if uvfits.is_fits(source.file):
                visibilities, position = uvfits.read_uvfits(source.file)
            elif table.SEPARATORS.keys() & set(map(str.lower, source.file.suffixes)):
                visibilities = table.read_table(source)
            else:
                raise ValueError("the blackhole simulator reads .uvfits files and the EHT's .csv and .txt")
            visibilities = visibilities.clean()
            if not len(visibilities):
                raise ValueError("it holds no visibility that is not flagged")
        if any(
            len(t) == len(visibilities) and np.allclose(t.value, visibilities.value, 1e-4) for t in tables
        ):
            raise JobError(f"{source.file} repeats an earlier file's data, which would be counted twice")
        tables.append(
            replace(visibilities, band=visibilities.band + (tables[-1].band[-1] + 1 if tables else 0))
        )
    return Visibilities.join(tables), np.array([position.get("RA", 0), position.get("DEC", 0)], float)
