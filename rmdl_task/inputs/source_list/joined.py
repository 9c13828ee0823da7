"""A source list on the cubes of several bands: each band is extracted and corrected on its own grid, then joined."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from ...faraday.band import Band
from ...parset.bands import split_bands
from ...parset.options import Settings
from ..cubes.joined import check_units, shared_beams
from ..cubes.observation import open_observation
from ..shared_bands import share_bands
from ..spectrum import Spectrum
from ..spectrum_table import SpectrumTable, concatenated, joined_by_name
from .source import ListSource, Mapper, extract_list


def open_source_list(settings: Settings, scratch: Path, mapper: Mapper) -> ListSource:
    """Reads the spectrum of each row of `settings.sources`. Raises `InputError`."""
    bands = split_bands(settings)
    observations = [open_observation(own, scratch) for own in bands]
    if len(bands) == 1:
        return extract_list(bands[0], observations[0], scratch, mapper)
    check_units(observations)
    # `region` and `mask` are those of the first band.
    bands[1:] = [replace(own, region=None, mask=None) for own in bands[1:]]
    each = zip(bands, observations, shared_beams(observations, settings.smooth_beam), strict=True)
    first, *others = sources = [extract_list(own, whole, scratch, mapper, beam) for own, whole, beam in each]
    for source in others if settings.region or settings.mask else ():
        unwanted = np.flatnonzero(~first.listed.wanted)
        source.spectra.put(unwanted, [Spectrum.joined([])] * len(unwanted))
    tables = [SpectrumTable(source.spectra, source.position_deg, source.details) for source in sources]
    table = joined_by_name(concatenated(tables, scratch), scratch)
    shared, batches, leakage = share_bands(table.spectra, table.details)
    return replace(
        first,
        bands=shared,
        batches=batches,
        leakage=leakage,
        spectra=table.spectra,
        details=table.details,
        solved_fields=tuple(field for source in sources for field in source.solved_fields),
        whole_band_err=max((source.whole_band_err for source in sources if source.whole_band_err), default=None),
        channels=Band.joined([source.channels for source in sources]),
    )
