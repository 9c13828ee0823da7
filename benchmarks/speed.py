"""Speed and memory on one CPU core, beside RM-Tools and rm-lite (pip install '.[benchmark]'). It needs Linux.

    python benchmarks/speed.py [--write] [--scale 0.5] [TABLE ...]

It prints the tables of docs/method/speed.md, and with --write puts them there.
"""

import argparse
import contextlib
import os
import runpy
import tempfile
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"  # idle threads would count as CPU time

import speed_jobs as jobs
from operations import operations_table
from speed_features import features
from speed_inputs import as_channel_files, as_gzip, as_tiles, write_field, write_table
from speed_jobs import ALL, LEARNED, cpu_s

from rmdl_task.faraday.telescopes import LOFAR_HBA, MGCLS, POSSUM, even_band

DOCS = Path(__file__).absolute().parent.parent / "docs"
PEERS_AND_OURS = ["RM-Tools", "rm-lite", "All four stages", "`[unet, cnn]`"]
TINY_SIDE = 16  # pixels; a run on so few is all fixed costs


def ours(keys, stages):
    return cpu_s(jobs.command, keys | {"stages": stages})


def with_ratios(rates):
    """RM-Tools' rate, and the others each with its ratio to that."""
    return [f"{rates[0]:,.0f}", *(f"{rate:,.0f} ({rate / rates[0]:.1f}x)" for rate in rates[1:])]


def median_s(run, keys):
    """Of three runs, since the first use of a virtual machine's memory can add a third to one of them."""
    return sorted(run(keys) for _ in range(3))[1]


def bands(side):
    """Pixels a CPU-second beyond those of a tiny field. Each program gets a field that takes it some seconds."""
    yield ["Band", "Sides of the fields", *PEERS_AND_OURS]
    for name, band, sides in (
        ("MGCLS", MGCLS, (96, 96, 256, 1024)),
        ("POSSUM", POSSUM, (40, 64, 192, 448)),
        ("LOFAR", LOFAR_HBA, (32, 48, 160, 320)),
    ):
        runs = (
            lambda _, band=band: cpu_s(jobs.rm_tools, band),
            lambda _, band=band: cpu_s(jobs.rm_lite, band),
            lambda keys: ours(keys, ALL),
            lambda keys: ours(keys, LEARNED),
        )
        rates, sides = [], [*sides[:2], *map(side, sides[2:])]
        for run, pixels in zip(runs, sides, strict=True):
            spent_s = median_s(run, write_field(band, pixels)) - median_s(run, write_field(band, TINY_SIDE))
            rates.append((pixels**2 - TINY_SIDE**2) / spent_s)
        yield [f"{name}, {len(band)} channels", ", ".join(map(str, sides)), *with_ratios(rates)]


def spectra(side):
    """Spectra a CPU-second."""
    count, peer_count, keys = side(64) ** 2, 10, {"phi_max": 1000}
    small = [ours(write_table(POSSUM, peer_count) | keys, stages) for stages in (ALL, LEARNED)]
    rates = [peer_count / cpu_s(peer, peer_count, keys["phi_max"]) for peer in (jobs.rm_tools_1d, jobs.rm_lite_1d)]
    keys |= write_table(POSSUM, count)
    for stages, fixed_s in zip((ALL, LEARNED), small, strict=True):
        rates.append((count - peer_count) / (ours(keys, stages) - fixed_s))
    yield ["Rows", *PEERS_AND_OURS]
    yield [count, *with_ratios(rates)]


def skies(_):
    """CPU seconds, on a field small enough for the peers."""
    yield ["32 x 32 pixels of POSSUM", *PEERS_AND_OURS]
    for name, source_share in (("Empty", 0), ("Sparse", 0.1), ("Filled", 1)):
        keys = write_field(POSSUM, 32, source_share)
        peers_s = [cpu_s(peer, POSSUM) for peer in (jobs.rm_tools, jobs.rm_lite)]
        yield [name, *(f"{spent_s:.1f}" for spent_s in (*peers_s, ours(keys, ALL), ours(keys, LEARNED)))]


def forms(side):
    """CPU seconds for one field in each form."""
    plain = write_field(POSSUM, side(128))
    yield [f"{side(128)} x {side(128)} pixels of POSSUM", "`[unet, cnn]`"]
    for name, form in (("Cubes", plain.copy), ("gzip", as_gzip), ("`.fz`", as_tiles), ("864 files", as_channel_files)):
        yield [name, f"{ours(form(), LEARNED):.1f}"]


def interfaces(side):
    """CPU seconds with all four stages."""
    fields, columns = (("MGCLS", MGCLS, 48), ("POSSUM", POSSUM, side(96))), []
    for _, band, pixels in fields:
        keys = write_field(band, pixels) | {"stages": ALL}
        timed = {
            "The command": (jobs.command, keys),
            "The command, with figures and the report": (jobs.command, keys | {"plots": True}),
            "`rmdl_task.run`": (jobs.python_run, keys),
            "`rmdl_task.analyse`": (jobs.python_analyse, ALL),
            **({"The CASA task": (jobs.casa_task, keys)} if jobs.has_casa() else {}),
            "`rmdl_tools plot`": (jobs.tool, "plot", "out", "8 8"),
            "`rmdl_tools map`": (jobs.tool, "map", "out", "unet_rm", "--vectors"),
            "`rmdl_tools inject --count 1000`": (jobs.tool, "inject", "out", "--count", "1000"),
        }
        columns.append([f"{cpu_s(*job):.1f}" for job in timed.values()])
    yield ["Interface", *(f"{name}, {pixels} x {pixels}" for name, _, pixels in fields)]
    yield from zip(timed, *columns, strict=True)


def start(_):
    """CPU seconds of whole programs, imports and exit included."""
    keys = write_field(MGCLS, TINY_SIDE)
    yield [f"{TINY_SIDE} x {TINY_SIDE} pixels of MGCLS", "CPU seconds"]
    yield ["RM-Tools' three commands", f"{jobs.programs_cpu_s(*jobs.rm_tools_commands(MGCLS)):.1f}"]
    yield ["`rmdl_task --help`", f"{jobs.programs_cpu_s(['rmdl_task', '--help']):.1f}"]
    for name, own in (
        ("`[unet, cnn]`", {"stages": LEARNED}),
        ("All four stages", {}),
        ("With figures", {"plots": True}),
    ):
        yield [name, f"{jobs.programs_cpu_s(['rmdl_task', *jobs.new_run(keys | own)]):.1f}"]


def channels(side):
    """All four stages on equally many voxels, in a process that holds no peer."""
    yield ["Channels", "Side", "Microseconds a pixel", "Microseconds a pixel and channel", "Peak MB of the process"]
    for count, pixels in ((288, side(212)), (960, side(116)), (4096, side(56))):
        band, keys = even_band(856e6, 1712e6, count), {"memory_limit": "300MB"}
        fixed_s = jobs.measure(jobs.command, write_field(band, TINY_SIDE) | keys, fresh=True)[0]
        spent_s, peak_mb = jobs.measure(jobs.command, write_field(band, pixels) | keys, fresh=True)
        each_us = 1e6 * (spent_s - fixed_s) / (pixels**2 - TINY_SIDE**2)
        yield [count, pixels, f"{each_us:,.0f}", f"{each_us / count:.2f}", f"{peak_mb:.0f}"]


def operations(_):
    """Counts, which no machine changes."""
    return operations_table()


TABLES = (bands, spectra, skies, forms, interfaces, features, start, channels, operations)
TABLES = {table.__name__: table for table in TABLES}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=f"default all: {', '.join(TABLES)}")
    parser.add_argument("--scale", type=float, default=1, help="a factor on the sides of our larger fields")
    parser.add_argument("--write", action="store_true", help="put the tables into docs/method/speed.md")
    options = parser.parse_args()
    if unknown := set(options.tables) - set(TABLES):
        parser.error(f"there is no table {', '.join(unknown)}")
    jobs.import_everything()
    with_tables, page = runpy.run_path(DOCS / "generate.py")["with_tables"], DOCS / "method" / "speed.md"
    for name in options.tables or TABLES:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            head, *rows = TABLES[name](lambda pixels: max(2 * TINY_SIDE, round(options.scale * pixels)))
        text = "".join(f"| {' | '.join(map(str, row))} |\n" for row in (head, ["---"] * len(head), *rows))
        print(f"{name}: {TABLES[name].__doc__}\n\n{text}", flush=True)
        if options.write:
            page.write_text(with_tables(page, **{name: text}), encoding="utf-8")
    if options.write and not options.tables:
        command = f"```\npython benchmarks/speed.py --write --scale {options.scale:g}\n```\n"
        page.write_text(with_tables(page, command=command), encoding="utf-8")


if __name__ == "__main__":
    main()
