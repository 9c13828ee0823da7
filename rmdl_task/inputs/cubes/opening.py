"""Opening an image, whatever its format."""

from pathlib import Path

from .fits_image import open_fits_image
from .image import Image


def open_image(path: Path, scratch: Path) -> Image:
    """Opens a FITS or CASA image.

    What cannot be read in place (compressed files, CASA images) is unpacked into `scratch`.
    """
    if not path.is_dir():
        return open_fits_image(path, scratch)
    from .casa_image import open_casa_image  # spectral-cube takes over a second to import

    return open_casa_image(path, scratch)
