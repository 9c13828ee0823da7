"""Lays out the CASA task as a package: `python -m rmdl_task.casa.build FOLDER [--generator WHEEL]`."""

import argparse
import subprocess
import tempfile
import zipfile
from pathlib import Path

from ..parset.external import TASK, casa_xml


def lay_out(package: Path) -> Path:
    """Writes the files that `buildmytasks` starts from into `package`, and returns the path of the XML file."""
    xml = package / f"{TASK}.xml"
    for name in ("private", "gotasks"):
        (package / name).mkdir(parents=True, exist_ok=True)
    xml.write_text(casa_xml(), encoding="utf-8")
    (package / "private" / f"task_{TASK}.py").write_text(f"from rmdl_task.casa.task_rmdl import {TASK}\n")
    for folder in (package, package / "gotasks"):
        (folder / "__init__.py").write_text(f"from .{TASK} import {TASK}\n")
    (package / "private" / "__init__.py").touch()
    return xml


def generate(package: Path, xml: Path, wheel: Path) -> None:
    """Runs the generator behind `buildmytasks`, which pip CASA lacks, from the casagui wheel that holds it."""
    with zipfile.ZipFile(wheel) as archive, tempfile.TemporaryDirectory() as scratch:
        jar = archive.extract(next(name for name in archive.namelist() if name.endswith(".jar")), scratch)
        for arguments in (
            [f"output-task={package}", "-task"],
            [f"output-gotask={package / 'gotasks'}", f"gotask-imp-module={package.name}", "-gotask"],
        ):
            subprocess.run(["java", "-jar", jar, *arguments, str(xml)], check=True, stdout=subprocess.DEVNULL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the package to make; its name is the one to import")
    parser.add_argument(
        "--generator", type=Path, help="the wheel of casagui 0.4.3; without it, run buildmytasks in the folder"
    )
    options = parser.parse_args()
    package = options.folder.absolute()
    if not package.name.isidentifier() or package.name == "rmdl_task":
        parser.error(f"{package.name!r} cannot be imported as a new package; choose a name such as rmdl_casa")
    if package.exists() and any(package.iterdir()) and not (package / "private" / f"task_{TASK}.py").exists():
        parser.error(f"{package} holds other files, which the task's might replace; choose a new folder")
    xml = lay_out(package)
    if options.generator:
        generate(package, xml, options.generator)


if __name__ == "__main__":
    main()
