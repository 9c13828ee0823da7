"""The commands: arguments in, exit code out. Only here do errors become messages."""

import argparse
import atexit
import errno
import gc
import logging
import os
import re
import sys
import traceback
from collections.abc import Callable
from concurrent.futures import BrokenExecutor
from pathlib import Path

from .errors import InputError, RunError
from .parset.reader import read_command_line
from .runtime.tuning import tune_process
from .task import run_settings

RESUME = "Earlier products are untouched, and the same command goes on from the finished tiles."


def _full_disk(error: BaseException | None) -> str | None:
    """Returns the cause if the error, or one behind it, says that the disk is full."""
    # It goes by the words, because numpy, astropy and safetensors drop the error's number.
    causes = "|".join(os.strerror(number) for number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG))
    while error is not None:
        if match := re.search(rf"({causes})|\d+ requested and \d+ written|Not enough space on disk", str(error)):
            return match[1] or "the disk took only part of a file"
        error = error.__cause__ or error.__context__
    return None


def _exit_code(program: str, work: Callable[[], object]) -> int:
    tune_process()
    atexit.register(gc.freeze)  # or Python would search all that was imported for garbage before it ends
    package = logging.getLogger("rmdl_task")
    handler = logging.StreamHandler()
    package.addHandler(handler)
    package.setLevel(logging.INFO)
    try:
        work()
    except (InputError, RunError) as error:
        print(f"{program}: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print(f"{program}: interrupted. {RESUME}", file=sys.stderr)
    except BrokenExecutor:
        print(
            f"{program}: a worker was killed, perhaps for want of memory; lower memory_limit or workers. {RESUME}",
            file=sys.stderr,
        )
    except Exception as error:
        if cause := _full_disk(error):
            print(f"{program}: cannot write ({cause}). Make room on the disk. {RESUME}", file=sys.stderr)
        else:
            traceback.print_exc()
    else:
        return 0
    finally:
        package.removeHandler(handler)
    return 1


def main(arguments: list[str] | None = None) -> int:
    """Runs `rmdl_task` with these arguments, or else the command line's, and returns its exit code."""
    return _exit_code(
        "rmdl_task", lambda: run_settings(read_command_line(sys.argv[1:] if arguments is None else arguments))
    )


def _tools_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("rmdl_tools", description="Helpers around rmdl_task.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("fetch-map", help="download the Galactic RM map into astropy's cache")
    demo = commands.add_parser("demo", help="simulate a galaxy cluster, run the task on it, and compare with the truth")
    demo.add_argument("folder", type=Path, nargs="?", default=Path("rmdl_demo"))
    grid_demo = commands.add_parser("grid-demo", help="the same for an RM grid of a simulated POSSUM tile")
    grid_demo.add_argument("folder", type=Path, nargs="?", default=Path("rmdl_grid_demo"))
    grid_demo.add_argument(
        "--two-tiles", action="store_true", help="write only cubes and lists, of two tiles that overlap"
    )
    diffuse_demo = commands.add_parser("diffuse-demo", help="the same for Galactic emission that fills a LOFAR field")
    diffuse_demo.add_argument("folder", type=Path, nargs="?", default=Path("rmdl_diffuse_demo"))
    plot = commands.add_parser("plot", help="draw the spectrum and QU-fits of a position in a finished run")
    inject = commands.add_parser("inject", help="add known sources to a finished run's empty pixels, and measure them")
    sky_map = commands.add_parser("map", help="draw one map of a finished run, or a cut through a cube, for a paper")
    ds9 = commands.add_parser("ds9", help="show a position's figures in DS9; a run's rmdl.ds9 calls this")
    for name, meaning in (
        ("xpa", "the XPA address of that DS9"),
        ("x", "90.43d, or a pixel from 1"),
        ("y", "likewise"),
    ):
        ds9.add_argument(f"--{name}", required=True, help=meaning)
    for command in (demo, grid_demo, diffuse_demo):
        command.add_argument("--inputs-only", action="store_true", help="write the simulated files, and stop")
    for command in (plot, inject, sky_map, ds9):
        command.add_argument("out_dir", type=Path, help="the folder of the finished run")
        command.add_argument("--prefix", default="", help="the prefix of that run")
    plot.add_argument(
        "position", help="a pixel, '120 45'; an ICRS position, '90.43d -39.99d'; or the name of a spectrum"
    )
    plot.add_argument(
        "--output",
        type=Path,
        default=Path("spectrum.png"),
        help="the figure; its ending sets the format (default spectrum.png)",
    )
    plot.add_argument("--model", help="after QU-fitting: the model of the corner plot (default the likeliest)")
    plot.add_argument("--samples", type=Path, help="after QU-fitting: a FITS file for the posterior samples")
    sky_map.add_argument("product", help="such as pool_rm_residual, unet_frac_pol or the cube FDF_clean_tot")
    sky_map.add_argument("--output", type=Path, help="the figure; its ending sets the format (default PRODUCT.pdf)")
    sky_map.add_argument(
        "--box", type=int, nargs=4, metavar=("X_MIN", "Y_MIN", "X_MAX", "Y_MAX"), help="pixels of the map, from 0"
    )
    sky_map.add_argument("--range", type=float, nargs=2, metavar=("LOW", "HIGH"), help="in the product's unit")
    sky_map.add_argument("--colours", default="", help="one of matplotlib's colour maps")
    sky_map.add_argument("--vectors", action="store_true", help="add the magnetic field's direction")
    sky_map.add_argument("--no-contours", action="store_true", help="leave out those of Stokes I")
    sky_map.add_argument(
        "--depth", type=float, nargs="+", help="of a cube: one Faraday depth, or the ends of a range (default all)"
    )
    sky_map.add_argument(
        "--combine", choices=("peak", "mean", "sum"), default="peak", help="the planes in that range (default peak)"
    )
    sky_map.add_argument(
        "--strip",
        type=float,
        nargs=4,
        metavar=("X0", "Y0", "X1", "Y1"),
        help="of a cube: draw depth against position between two pixels",
    )
    sky_map.add_argument("--width", type=int, default=1, help="the pixels that are averaged across that strip")
    inject.add_argument("--count", type=int, help="sources to add (default 6000), or with --extended patches (30)")
    inject.add_argument("--extended", action="store_true", help="add faint extended emission, and test the pool stage")
    inject.add_argument(
        "--rm-rms",
        type=float,
        help="with --extended: the rms of its screen, rad/m2 (default a third of the resolution)",
    )
    inject.add_argument(
        "--output", type=Path, default=Path("rmdl_injection"), help="folder for the results (default rmdl_injection)"
    )
    commands.add_parser("stimela", help="print a Stimela cab for rmdl_task")
    commands.add_parser("casa-xml", help="print the XML description of the CASA task")
    return parser


def _run_tool(options: argparse.Namespace) -> None:
    if options.command == "fetch-map":
        from .inputs.galactic import fetch_map

        print(f"The Galactic RM map is in astropy's cache: {fetch_map()}")
    elif options.command == "demo":
        from .tools.demo import run_demo

        print(run_demo(options.folder, options.inputs_only))
    elif options.command == "grid-demo":
        from .tools.grid_demo import run_grid_demo, write_two_tiles

        print(
            write_two_tiles(options.folder) if options.two_tiles else run_grid_demo(options.folder, options.inputs_only)
        )
    elif options.command == "diffuse-demo":
        from .tools.diffuse_demo import run_diffuse_demo

        print(run_diffuse_demo(options.folder, options.inputs_only))
    elif options.command == "plot":
        from .tools.plot import plot_position

        where = options.out_dir, options.prefix, options.position
        for path in plot_position(*where, options.output, options.model, options.samples):
            print(f"Wrote {path}")
    elif options.command == "ds9":
        from .tools.ds9 import show_in_ds9

        show_in_ds9(options.out_dir, options.prefix, options.xpa, options.x, options.y)
    elif options.command == "map":
        from .tools.sky_map import Look, draw_map

        output = options.output or Path(f"{options.product}.pdf")
        look = options.box, options.range, options.colours, not options.no_contours, options.vectors
        cut = options.depth, options.combine, options.strip, options.width
        notes = draw_map(options.out_dir, options.prefix, options.product, output, Look(*look, *cut))
        print(f"Wrote {output}. {notes}".strip())
    elif options.command == "inject" and options.extended:
        from .tools.extended_injection import DEFAULT_PATCHES, run_extended_injection

        count = DEFAULT_PATCHES if options.count is None else options.count
        print(run_extended_injection(options.out_dir, options.prefix, count, options.rm_rms, options.output))
    elif options.command == "inject":
        from .tools.injection import DEFAULT_SOURCES, run_injection

        if options.rm_rms is not None:
            raise InputError("--rm-rms applies to extended emission. Add --extended, or leave it out.")
        count = DEFAULT_SOURCES if options.count is None else options.count
        print(run_injection(options.out_dir, options.prefix, count, options.output))
    else:
        from .parset.external import casa_xml, stimela_cab

        print(stimela_cab() if options.command == "stimela" else casa_xml(), end="")


def tools(arguments: list[str] | None = None) -> int:
    """Runs `rmdl_tools` with these arguments, or else the command line's, and returns its exit code."""
    options = _tools_parser().parse_args(arguments)
    return _exit_code("rmdl_tools", lambda: _run_tool(options))
