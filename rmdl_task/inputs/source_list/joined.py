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
    """Extracts and corrects the spectrum of each row of `settings.sources`, in Jy.

    Args:
        settings: The run's parset values.
        scratch: A folder for the spectra, which must last as long as the source.
        mapper: Calls a function on each group of sources, perhaps in workers.

    Raises:
        InputError: If the cubes or the list cannot be used.
    """
    bands = split_bands(settings)
    observations = [open_observation(band_settings, scratch) for band_settings in bands]
    if len(bands) == 1:
        return extract_list(bands[0], observations[0], scratch, mapper)
    check_units(observations)
    # `region` and `mask` are those of the first band.
    bands[1:] = [replace(band_settings, region=None, mask=None) for band_settings in bands[1:]]
    beams = shared_beams(observations, settings.smooth_beam)
    sources = [
        extract_list(band_settings, observation, scratch, mapper, beam)
        for band_settings, observation, beam in zip(bands, observations, beams, strict=True)
    ]
    first, *others = sources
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
