"""The sizes of sources, as source finders list them."""

import logging
import re
from dataclasses import dataclass

import numpy as np
from astropy.coordinates import SkyCoord

from ...faraday.band import FWHM_PER_SIGMA
from ...imaging.beams import covariance_deg2
from ..cubes.beams import beam_text
from ..cubes.observation import Observation
from ..text_table import Rows, as_floats, number_in
from ..titles import plain, shape_column, split_unit
from ..units import convert_unit

log = logging.getLogger(__name__)
_PARTS = ("major", "minor", "angle")
_AEGEAN = {"a": "major", "b": "minor", "pa": "angle", "psfa": "beam major", "psfb": "beam minor", "psfpa": "beam angle"}
_MAJOR_ERROR = re.compile(r"(e|err)(dc)?(maj(or)?(ax(is)?)?|a)|maj(or)?(ax(is)?)?(deconv)?err(or)?")
_RESOLVED_SIGMA = 4.0  # a choice, above the usual 3 since finders understate their errors
# Most sources are unresolved, so the smaller sizes of a list this long show the beam of its image, to about this share.
_FEWEST_ROWS, _SAME_BEAM = 10, 0.2


@dataclass(frozen=True, eq=False)
class Shapes:
    """The intrinsic sizes of the listed sources, as Gaussians."""

    covariance_deg2: np.ndarray  # (row, 2, 2): without any beam, along east and north of the cubes; NaN if not listed
    trusted: np.ndarray  # (row): whether it is used unless the cubes contradict it. Others are used if they confirm it


def _numbers(rows: Rows, at: int) -> np.ndarray:
    """Reads a column, with NaN for what is no number, such as an upper limit."""
    try:
        return as_floats(rows.columns[at])
    except ValueError:
        return np.array([number_in(str(cell)) for cell in rows.columns[at]], float)


class ShapeColumns:
    """Collects the columns of sizes from the parts of a list."""

    def __init__(self) -> None:
        self._values: dict[str, list[np.ndarray]] = {}
        self._titles: dict[str, tuple[str, str]] = {}  # with their units
        self._frame = "icrs"

    def add(self, rows: Rows, frame: str) -> None:
        """Keeps the size columns of one part.

        Position angles count from the north of `frame`, that of the positions.
        """
        titles, column_of, self._frame = list(map(plain, rows.titles)), {}, frame
        is_aegean = ("psfa" in titles or {"island", "source"} <= set(titles)) and "a" in titles
        is_aegean &= not any(shape_column(title)[0] == "major" for title in rows.titles)
        for at, title in enumerate(rows.titles):
            part, deconvolved, unit = shape_column(title)
            name = f"deconvolved {part}" if deconvolved else part
            if not name and _MAJOR_ERROR.fullmatch(titles[at]):
                name = "error"
            if is_aegean:
                name = _AEGEAN.get(titles[at], name)
            if name and name not in column_of:
                column_of[name], self._titles[name] = at, (title, unit or split_unit(title)[1])
        for name, at in column_of.items():
            self._values.setdefault(name, []).append(_numbers(rows, at))

    def _degrees(self, observation: Observation) -> dict[str, np.ndarray]:
        """Converts all columns to degrees. Raises `ValueError` for a unit that is no angle."""
        columns = {name: np.concatenate(parts) for name, parts in self._values.items()}
        # Finders write sizes in degrees or arcsec, often with no unit. Those are so far apart that the beam tells.
        major = columns[first := "major" if "major" in columns else "deconvolved major"]
        typical = np.median(major[major > 0]) if (major > 0).any() else 0
        default_unit = self._titles[first][1] or ("arcsec" if typical > 60 * np.asarray(observation.beam)[0] else "deg")
        for name, (title, unit) in self._titles.items():
            unit = (
                (unit or ("deg" if "angle" in name else default_unit))
                .lower()
                .replace('"', "arcsec")
                .replace("'", "arcmin")
            )
            if not (known := convert_unit(re.sub(r"(?<=[cdnel])s$", "", unit), ("deg", "pix"))):
                raise ValueError(f"the unit of {title} is no angle")
            columns[name] = columns[name] * known[1] * (observation.grid.pixel_deg if known[0] == "pix" else 1)
        return columns

    def shapes(self, observation: Observation, positions: SkyCoord) -> Shapes | None:
        """Returns the sizes of all rows, which lie at `positions`; or None if the list gives none."""
        if not {"major", "deconvolved major"} & set(self._values):
            return None
        try:
            columns = self._degrees(observation)
        except ValueError as cause:
            log.warning("Warning: the listed sizes are not used, because %s. Give it in columns.", cause)
            return None
        beam, pole = np.asarray(observation.beam), SkyCoord(0, 90, unit="deg", frame=self._frame).icrs
        turn_deg = positions.position_angle(pole).deg - observation.grid.north_deg(positions)

        def ellipses(prefix: str) -> np.ndarray:
            major, minor, angle = (columns.get(prefix + part, np.full(len(positions), np.nan)) for part in _PARTS)
            angle = np.where(np.isnan(angle), columns.get("angle", np.nan), angle)
            minor = np.where(minor >= 0, minor, major)
            axes = np.where(np.isnan(angle), np.hypot(major, minor) / 2**0.5, [major, minor])  # round, without an angle
            return covariance_deg2(np.c_[np.where(major >= 0, axes, np.nan).T, np.nan_to_num(angle) + turn_deg])

        if deconvolved := "deconvolved major" in columns:
            intrinsic, doubted = ellipses("deconvolved "), False
        elif "beam major" in columns:
            intrinsic, doubted = ellipses("") - ellipses("beam "), False
        else:
            intrinsic, doubted = ellipses("") - covariance_deg2(beam), _is_of_another_beam(columns["major"], beam)
        kind = "deconvolved" if deconvolved else "fitted"
        title = self._titles["deconvolved major" if deconvolved else "major"][0]
        log.info("The %s sizes of the sources are in the column %s.", kind, title)

        # How far the fitted major axis exceeds the beam, in its errors.
        major = np.linalg.eigvalsh(np.nan_to_num(intrinsic))[:, 1].clip(0) ** 0.5 * FWHM_PER_SIGMA
        fitted = np.fmax(columns.get("major", np.hypot(major, beam[0])), major).clip(1e-12)
        error = columns.get("error", np.zeros(len(intrinsic)))
        error = np.where(error > 0, error, np.nan)
        sigmas = (fitted - np.sqrt(fitted**2 - major**2)) / error
        # Finders often understate their errors, so Stokes I is the better judge of a size wherever there is a cube.
        trusted = np.isnan(sigmas) | (sigmas > _RESOLVED_SIGMA)
        return Shapes(intrinsic, trusted & ("I" not in observation.stacks and not doubted))


def _is_of_another_beam(major_deg: np.ndarray, beam: np.ndarray) -> bool:
    """Whether fitted sizes seem to come from an image of another resolution than the cubes'."""
    sizes = major_deg[major_deg > 0]
    if len(sizes) < _FEWEST_ROWS or abs(np.percentile(sizes, 25) / beam[0] - 1) < _SAME_BEAM:
        return False
    log.info(
        "The smaller sizes in the list are unlike the beam of %s, so each is used only where the cubes confirm it. "
        "If they are deconvolved, say so in columns, as dc_maj, dc_min and dc_pa.",
        beam_text(beam),
    )
    return True
