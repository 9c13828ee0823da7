"""The names under which WSClean and CASA's tclean write the other products of a restored image."""

import re
from pathlib import Path
from typing import NamedTuple

_WSCLEAN = re.compile(r"(?P<run>.+?)(?P<stokes>-[IQUV])?-image(?P<pb>-pb)?(?P<ending>\.fits(\.gz|\.fz)?)")
_CASA = re.compile(r"(?P<run>.+)\.image(?P<pb>\.pbcor)?(?P<ending>(\.fits(\.gz|\.fz)?)?)")


class ImagerFiles(NamedTuple):
    """The imager's other products that exist, and that can be used with the image."""

    psf: Path | None = None
    residual: Path | None = None
    model: Path | None = None
    primary_beam: Path | None = None  # by which the image was divided, but not its residual and model
    flat_residual: Path | None = None  # the residual before it was divided by the primary beam, as the image is

    @property
    def tells_cleaned_part(self) -> bool:
        """Whether the part of the image that was cleaned can be told from the rest."""
        return bool(self.residual or self.model)


def imager_files(image: Path, folder: Path | None = None) -> ImagerFiles:
    """Finds the PSF, residual and model of a restored image, by WSClean's and tclean's names.

    Args:
        image: The path of the restored image.
        folder: Where to look. By default it is the image's own folder.
    """

    def existing(name: str) -> Path | None:
        return path if (path := (folder or image.parent) / name).exists() else None

    if match := _WSCLEAN.fullmatch(image.name):
        run, stokes, pb, ending = (part or "" for part in match.group("run", "stokes", "pb", "ending"))
        psf, residual, model = (
            existing(f"{run}{part}{ending}") for part in ("-psf", f"{stokes}-residual", f"{stokes}-model")
        )
        if not pb:
            return ImagerFiles(psf, residual, model)
        return ImagerFiles(psf, existing(f"{run}{stokes}-residual-pb{ending}"), flat_residual=residual)
    if match := _CASA.fullmatch(image.name):
        psf, residual, model, beam = (
            existing(f"{match['run']}.{part}{match['ending']}") for part in ("psf", "residual", "model", "pb")
        )
        # With restoringbeam = 'common' the image holds a smoothed residual, so neither follows from the other.
        if residual and model and (beam or not match["pb"]):
            return ImagerFiles(psf, residual, model, beam if match["pb"] else None)
    return ImagerFiles()
