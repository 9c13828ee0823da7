"""The pixel grid of an image on the sky."""

import warnings
from dataclasses import dataclass

import numpy as np
from astropy import units
from astropy.coordinates import SkyCoord
from astropy.io import fits
from astropy.wcs import WCS
from astropy.wcs.utils import pixel_to_pixel, wcs_to_celestial_frame

from ...errors import InputError
from .image import Image

_SAME_GRID_PIXELS = 0.01


@dataclass(frozen=True, eq=False)
class SkyGrid:
    """An image's two-dimensional WCS and its (y, x) shape. Pixels count from 0."""

    wcs: WCS
    shape: tuple[int, int]

    @classmethod
    def of(cls, image: Image) -> "SkyGrid":
        """Reads the grid from an image's header. Raises `InputError` if its WCS cannot be used."""
        header, axes = image.header.copy(), image.axes
        # The other axes are read separately, and wcslib refuses some that surveys write.
        for number in set(range(1, 8)) - {axes.x, axes.y}:
            for key in (f"CTYPE{number}", f"CUNIT{number}", f"CDELT{number}"):
                header.remove(key, ignore_missing=True, remove_all=True)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                wcs = WCS(header, naxis=[axes.x, axes.y])
                # CD and CROTA become CDELT and PC, which every viewer reads.
                wcs = WCS(wcs.to_header(relax=True))
        except (ValueError, KeyError, MemoryError) as error:
            raise InputError(
                f"The sky WCS of {image.path} cannot be used: {' '.join(str(error).split())} Mend its header."
            ) from error
        matrix = wcs.pixel_scale_matrix
        scale = np.hypot(*matrix.T) * np.where(matrix.diagonal() < 0, -1, 1)
        if (wcs.wcs.cdelt == 1).all():
            wcs.wcs.pc, wcs.wcs.cdelt = matrix / scale[:, None], scale
        return cls(wcs, image.shape)

    @property
    def on_sky(self) -> bool:
        """Whether the WCS is celestial."""
        return bool(self.wcs.has_celestial)

    def header(self) -> fits.Header:
        """Returns the FITS cards of the two axes."""
        header = self.wcs.to_header(relax=True)
        for key in ("WCSAXES", "RESTFRQ", "RESTWAV", "SPECSYS", "SSYSOBS", "VELREF", "VELOSYS", "MJDREF", "DATEREF"):
            header.remove(key, ignore_missing=True)
        return header

    def matches(self, other: "SkyGrid") -> bool:
        """Whether both grids have the same pixels on the sky, and the same north."""
        if self.shape != other.shape or self.on_sky != other.on_sky:
            return False
        if self.header() == other.header():
            return True
        y, x = np.meshgrid(*(np.linspace(0, max(1, length - 1), 5) for length in self.shape))
        other_x, other_y = pixel_to_pixel(self.wcs, other.wcs, x, y)
        same_north = not self.on_sky or self.wcs.wcs.lngtyp == other.wcs.wcs.lngtyp
        return bool(same_north and np.nanmax(np.hypot(other_x - x, other_y - y)) < _SAME_GRID_PIXELS)

    def has_pixels_of(self, other: "SkyGrid") -> bool:
        """Whether the two match, or have one shape and one of them is a bare array, with no axes to say otherwise."""
        bare = (
            not any(grid.wcs.wcs.ctype) and np.allclose(grid.wcs.pixel_scale_matrix, np.eye(2))
            for grid in (self, other)
        )
        return self.matches(other) or (self.shape == other.shape and any(bare))

    def holds(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Tells which positions lie on the image.

        Args:
            x, y: Pixels from 0, in any one shape. NaN is not on the image.

        Returns:
            A mask of that shape.
        """
        return (x >= -0.5) & (x < self.shape[1] - 0.5) & (y >= -0.5) & (y < self.shape[0] - 0.5)

    def cut(self, ys: slice, xs: slice) -> "SkyGrid":
        """Returns the grid of a part of the image.

        Args:
            ys, xs: Its rows and columns, each with a start and a stop.
        """
        return SkyGrid(self.wcs[ys, xs], (ys.stop - ys.start, xs.stop - xs.start))

    def thinned(self, step: int) -> WCS:
        """Returns a WCS whose pixel n is pixel n * step of this one."""
        wcs = self.wcs.deepcopy()
        wcs.sip = None
        wcs.wcs.crpix, wcs.wcs.cdelt = (wcs.wcs.crpix - 1) / step + 1, wcs.wcs.cdelt * step
        return wcs

    def position(self, x: np.ndarray, y: np.ndarray) -> SkyCoord:
        """Converts pixels to sky positions.

        Args:
            x, y: Pixels from 0, in any one shape.

        Returns:
            ICRS positions of that shape; NaN without a sky WCS.
        """
        if not self.on_sky:
            return SkyCoord(np.full(np.shape(x), np.nan), np.full(np.shape(x), np.nan), unit="deg")
        return self.wcs.pixel_to_world(x, y).icrs

    def north_deg(self, positions: SkyCoord) -> np.ndarray:
        """Returns the position angle, east of ICRS north, of the north of this grid's own frame at each position."""
        in_frame = positions.transform_to(wcs_to_celestial_frame(self.wcs))
        return positions.icrs.position_angle(in_frame.directional_offset_by(0 * units.deg, 1 * units.arcsec).icrs).deg

    @property
    def pixel_deg(self) -> float:
        """The side of a square with the area of one pixel."""
        return float(abs(np.linalg.det(self.wcs.pixel_scale_matrix)) ** 0.5)

    @property
    def centre(self) -> SkyCoord:
        """The middle of the image, in ICRS. A survey tile's reference pixel may be far outside it."""
        return self.position(*(np.array(self.shape[::-1]) - 1) / 2)

    def east_north_deg(self, x: np.ndarray | None = None, y: np.ndarray | None = None) -> np.ndarray:
        """Computes the matrices that turn a step in pixels (x, y) into degrees east and north.

        Args:
            x, y: The pixels at which to do so, in any one shape. By default it is the image's centre.

        Returns:
            (..., 2, 2).
        """
        if x is None or y is None:
            y, x = (np.array(self.shape) - 1) / 2
        centre, steps = self.wcs.pixel_to_world(x, y), self.wcs.pixel_to_world([x + 1, x], [y, y + 1])
        length_deg, angle_rad = centre.separation(steps).deg, centre.position_angle(steps).rad
        return np.moveaxis(length_deg * np.array([np.sin(angle_rad), np.cos(angle_rad)]), (0, 1), (-2, -1))
