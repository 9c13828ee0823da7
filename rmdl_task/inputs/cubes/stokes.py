"""Finding the planes of Stokes I, Q and U among the user's files, by their labels."""

from pathlib import Path

from ...errors import InputError
from ...parset.options import Settings
from ..files import find_files
from .image import Image
from .opening import open_image

# For each Stokes parameter, its images, each with the plane to take from its Stokes axis.
Sources = dict[str, list[tuple[Image, int]]]
_OVERRULE = "If it is the labels that are wrong, set check_stokes = false."


def _open_all(pattern: str, key: str, scratch: Path) -> list[Image]:
    """Opens the images of one key. Raises `InputError` for correlations, angles or intensities."""
    images = [open_image(path, scratch) for path in find_files(pattern, key)]
    for image in images:
        labels = image.stokes_labels or ["I"]
        # Code 0 is what an imager leaves that never set the axis.
        if labels[0] not in ("I", "Q", "U", "V", "code 0"):
            kind = "feed correlations" if set(labels[0]) <= set("XYRL") else "planes"
            raise InputError(
                f"{key} = {image.path} holds the {kind} {', '.join(labels)}, which are not Stokes parameters. "
                "Image the calibrated data in Stokes Q and U."
            )
    return images


def _check_labels(images: dict[str, list[Image]], check_stokes: bool) -> None:
    labels = {stokes: opened[0].stokes_labels for stokes, opened in images.items()}
    for stokes, opened in images.items():
        for image in opened:
            file_labels = image.stokes_labels or [stokes]
            if stokes in file_labels or (len(file_labels) == 1 and not check_stokes):
                continue
            # Overruling labels that tell the files apart would turn swapped files into a wrong sign of RM.
            repeated = len(file_labels) == 1 and any(
                other != stokes and other_labels == file_labels for other, other_labels in labels.items()
            )
            raise InputError(
                f"stokes_{stokes.lower()} = {image.path}, but its header labels it Stokes {', '.join(file_labels)}. "
                f"Give the file that holds Stokes {stokes}. {_OVERRULE if repeated else ''}".strip()
            )


def _from_separate_files(settings: Settings, scratch: Path) -> Sources:
    keys = {stokes: f"stokes_{stokes.lower()}" for stokes in "QUI"}
    images = {
        stokes: _open_all(getattr(settings, key), key, scratch)
        for stokes, key in keys.items()
        if getattr(settings, key)
    }
    sources: Sources = {}
    taken: dict[tuple[Path, int], str] = {}
    for stokes, opened in images.items():
        for image in opened:
            labels = image.stokes_labels or []
            plane = labels.index(stokes) if stokes in labels else 0
            other = taken.setdefault((image.path.resolve(), plane), stokes)
            if other != stokes and (len(labels) < 2 or stokes in labels):
                raise InputError(
                    f"{keys[other]} and {keys[stokes]} are the same data, {image.path}. Give each its own file."
                )
            sources.setdefault(stokes, []).append((image, plane))
    _check_labels(images, settings.check_stokes)
    return sources


def _may_be_mislabelled(labels: list[str]) -> bool:
    """Whether these labels may just count the planes from 0 or 1. Imagers write I, V and U, V on purpose."""
    return len(labels) > 2 or (len(labels) == 2 and "V" not in labels)


def _from_one_cube(settings: Settings, scratch: Path) -> Sources:
    sources: Sources = {}
    images = _open_all(str(settings.cube), "cube", scratch)
    for image in images:
        labels = image.stokes_labels or []
        if not settings.check_stokes and _may_be_mislabelled(labels):
            labels = list("QU" if len(labels) == 2 else "IQU")
        for stokes in set(labels) & set("IQU"):
            sources.setdefault(stokes, []).append((image, labels.index(stokes)))
    if not {"Q", "U"} <= set(sources):
        seen = sorted({label for image in images for label in image.stokes_labels or []})
        advice = "Use stokes_q and stokes_u for separate files."
        if _may_be_mislabelled(labels):
            advice += (
                f" If its planes really are {'Q, U' if len(labels) == 2 else 'I, Q, U'}, set check_stokes = false."
            )
        raise InputError(
            f"cube = {settings.cube} has Stokes {', '.join(seen) or 'labels missing'}, but Q and U are needed. {advice}"
        )
    return {stokes: sources[stokes] for stokes in "QUI" if stokes in sources}


def find_stokes(settings: Settings, scratch: Path) -> Sources:
    """Finds the planes of Q, U and perhaps I, in that order. Compressed files are unpacked into `scratch`."""
    return _from_one_cube(settings, scratch) if settings.cube else _from_separate_files(settings, scratch)
