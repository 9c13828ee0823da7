"""Publishing, repeating, failing, resuming and distributing a run."""

import errno
import os
import resource
import runpy
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from fields import QUIET, assert_same_maps, busy_field, refusal, run, set_cards, write

import rmdl_task
from rmdl_task.analysis import results
from rmdl_task.analysis.results import Results
from rmdl_task.cli import main
from rmdl_task.driver import execute, plan
from rmdl_task.faraday.terms import TERMS, THIN
from rmdl_task.outputs.fits_writer import ImageFile
from rmdl_task.outputs.map_sink import MapSink
from rmdl_task.outputs.maps import Maps


def contents(folder="out"):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.name[0] != "."}


def arguments(keys):
    return [f"{key}={value}" for key, value in {**QUIET, **keys}.items()]


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(plan, "tile_size", lambda settings, setup, products, spectra: 4 * round(spectra**0.5))


def test_a_finished_run_is_not_repeated_and_not_replaced_unasked(caplog):
    keys = write()
    run(**keys, stages="unet, cnn", phi_max=None)
    before = contents()
    run(**keys, stages="unet, cnn", phi_max=None, overwrite=False, workers=2)
    rmdl_task.run("out/rmdl_resolved.in")
    assert caplog.text.count("already finished") == 2
    with pytest.raises(rmdl_task.InputError, match="overwrite = true"):
        run(**keys, overwrite=False)
    set_cards("Q", OBJECT="changed")
    with pytest.raises(rmdl_task.InputError, match="overwrite = true"):
        rmdl_task.run("out/rmdl_resolved.in", overwrite=False)
    assert contents() == before
    assert not any("cnn" in name for name in run(**keys)["files"])
    assert not list(Path("out").glob("cnn*"))


def test_a_deleted_product_is_made_again():
    keys = write()
    run(**keys)["files"]["unet_rm"].unlink()
    assert run(**keys, overwrite=False)["files"]["unet_rm"].exists()


def test_other_files_and_other_prefixes_are_left_alone():
    keys = write()
    Path("out").mkdir()
    for name in ("noise.fits", "notes.txt"):
        Path("out", name).write_text("mine")
    with pytest.raises(rmdl_task.InputError, match="did not write it"):
        run(**keys)
    run(**keys, prefix="a_")
    before = contents()
    run(**keys, prefix="b_")
    with pytest.raises(rmdl_task.InputError, match="would be replaced"):
        run(**keys, prefix="a_", mask="out/a_snr.fits")
    assert before.items() <= contents().items()
    assert before["noise.fits"] == b"mine"


def test_products_that_would_not_fit_are_refused(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: type("Usage", (), {"free": 10**6}))
    assert "write_cubes = false" in refusal(**write(), write_cubes=True)


@pytest.mark.parametrize("then", [{}, {"phi_max": 200}], ids=["same", "other"])
def test_a_full_disk_keeps_old_products_and_only_the_same_run_resumes(then, small_tiles, monkeypatch, capsys):
    keys = {**busy_field(24), "stages": "unet", "overwrite": True}
    run(**{**keys, "phi_max": 100})
    before, writes, write_tile = contents(), iter(range(88)), ImageFile.write

    def failing(*values):
        if next(writes, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        write_tile(*values)

    with monkeypatch.context() as patch:
        patch.setattr(ImageFile, "write", failing)
        assert main(arguments(keys)) == 1
    assert "No space left" in capsys.readouterr().err
    assert contents() == before
    assert main(arguments(keys | then)) == 0
    assert ("Resuming: 3 of 6" in capsys.readouterr().err) == (not then)
    assert_same_maps(run(**keys | then), run(**keys | then, out_dir="unbroken"))


@pytest.mark.parametrize("limit_bytes", [20_000, 26_000])
def test_a_disk_that_fills_after_the_last_tile_loses_nothing(limit_bytes, monkeypatch, capsys):
    """The limit cuts the catalogue short in its header, or in its rows, where numpy gives no error number."""
    keys, finish = {**busy_field(24), "stages": "unet", "catalogue": True}, MapSink._write_catalogue
    before = resource.getrlimit(resource.RLIMIT_FSIZE)

    def limited(*values):
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit_bytes, before[1]))
        try:
            finish(*values)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)

    with monkeypatch.context() as patch:
        patch.setattr(MapSink, "_write_catalogue", limited)
        assert main(arguments(keys)) == 1
    message = capsys.readouterr().err
    assert "Make room on the disk" in message
    assert "Traceback" not in message
    assert main(arguments(keys)) == 0
    assert "Resuming: 1 of 1" in capsys.readouterr().err


@pytest.mark.parametrize("change", ["rewritten", "cut", "removed"])
def test_an_input_that_changes_stops_the_run_and_spoils_no_tile(change, small_tiles, monkeypatch, capsys):
    keys, add, tiles = {**busy_field(24), "stages": "unet"}, MapSink.add, []
    original = Path("U.fits").read_bytes()

    def adding(*values):
        tiles.append(None)
        if len(tiles) == 2 and change == "removed":
            Path("U.fits").unlink()
        elif len(tiles) == 2:
            Path("U.fits").write_bytes(Path("Q.fits").read_bytes()[: 5000 if change == "cut" else None])
        return add(*values)

    with monkeypatch.context() as patch:
        patch.setattr(MapSink, "add", adding)
        assert main(arguments(keys)) == 1
    message = capsys.readouterr().err
    assert "U.fits was changed or removed" in message
    assert "Traceback" not in message
    Path("U.fits").write_bytes(original)
    assert_same_maps(run(**keys), run(**keys, out_dir="unbroken"))


@pytest.mark.parametrize("renames", [5, 45])
def test_a_run_that_dies_while_publishing_never_mixes_products(renames, monkeypatch):
    keys = write()
    run(**keys, phi_max=100)
    old, allowed, replace = contents(), iter(range(renames)), Path.replace

    def dying(path, target):
        if next(allowed, None) is None:
            raise KeyboardInterrupt
        return replace(path, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", dying)
        run(**keys)
    assert len({content == old[name] for name, content in contents().items() if name.endswith(".fits")}) == 1
    assert_same_maps(run(**keys, overwrite=False), run(**keys, out_dir="unbroken"))


def test_a_killed_run_resumes_and_a_second_run_is_kept_out(caplog):
    keys = {**busy_field(256, 0.05), "stages": "rmclean, unet", "workers": 2, "overwrite": False}
    with subprocess.Popen([sys.executable, "-m", "rmdl_task", *arguments(keys)], stderr=subprocess.DEVNULL) as process:
        while not list(Path("out").glob(".rmdl_work/tiles/*.npz")):
            assert process.poll() is None
            time.sleep(0.01)
        process.send_signal(signal.SIGSTOP)  # so that it cannot finish meanwhile
        try:
            assert "Another run" in refusal(**keys)
        finally:
            process.kill()
    resumed = run(**keys)
    assert "Resuming" in caplog.text
    serial = run(**{**keys, "workers": 1, "out_dir": "serial"})
    assert_same_maps(resumed, serial)
    assert resumed["unet_components"].tobytes() == serial["unet_components"].tobytes()


def test_spawned_workers_give_the_same_products(small_tiles, monkeypatch):
    keys = busy_field(24)
    monkeypatch.setattr(execute, "sys", type("Platform", (), {"platform": "darwin", "stderr": sys.stderr}))
    assert_same_maps(run(**keys, workers=2), run(**keys, out_dir="serial"))


def test_dask_gives_the_same_products_when_a_worker_is_killed(small_tiles):
    from distributed import Client, LocalCluster

    keys, killed = {**busy_field(96, 0.1), "stages": "rmclean, unet, cnn"}, []
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as cluster,
        Client(cluster) as client,
    ):
        victim = next(iter(client.run(os.getpid).values()))

        def kill():
            deadline = time.monotonic() + 120
            while not list(Path("out").glob(".rmdl_work/tiles/*.npz")) and time.monotonic() < deadline:
                time.sleep(0.01)
            os.kill(victim, signal.SIGKILL)
            killed.append(not Path("out/snr.fits").exists())

        (killer := threading.Thread(target=kill)).start()
        spread = run(**keys, scheduler=cluster.scheduler_address)
        killer.join()
    assert killed == [True]
    assert_same_maps(spread, run(**keys, out_dir="serial"))


def test_cluster_files():
    keys = write()
    for text, words in (
        ("cluster_class: subprocess.Popen", "not a Dask cluster"),
        ("[unclosed", "cannot be used"),
        ("workers: 2", "cluster_class"),
    ):
        Path("cluster.yaml").write_text(text)
        assert words in refusal(**keys, scheduler="cluster.yaml")
    Path("cluster.yaml").write_text(
        "cluster_class: distributed.LocalCluster\ncluster_kwargs: "
        "{n_workers: 1, host: 127.0.0.1, dashboard_address: null}"
    )
    assert_same_maps(run(**keys, scheduler="cluster.yaml"), run(**keys, out_dir="serial"))


@pytest.mark.parametrize("scaling", ["", "adapt_kwargs: {minimum_jobs: 2, maximum_jobs: 2, interval: 0.1s}"])
def test_a_refused_job_ends_the_run(scaling, monkeypatch, capfd):
    Path("sbatch").write_text("#!/bin/sh\necho 'invalid partition' >&2\nexit 1\n")
    Path("sbatch").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}:{os.environ['PATH']}")
    Path("cluster.yaml").write_text(
        f"cluster_class: dask_jobqueue.SLURMCluster\n{scaling}\n"
        "cluster_kwargs: {cores: 1, memory: 1GB, scheduler_options: {host: 127.0.0.1, dashboard_address: null}}"
    )
    assert "invalid partition" in refusal(**write(), scheduler="cluster.yaml")
    assert "Traceback" not in capfd.readouterr().err


def test_the_slurm_example_makes_a_job_script():
    import yaml
    from dask_jobqueue.slurm import SLURMJob

    example = yaml.safe_load((Path(__file__).parent.parent / "parsets" / "slurm.yaml").read_text())
    assert example["cluster_class"] == "dask_jobqueue.SLURMCluster"
    assert "--nthreads 1" in SLURMJob("tcp://127.0.0.1:1", **example["cluster_kwargs"]).job_script()


def test_workers_start_after_threaded_work_in_the_same_process():
    """OpenMP hangs in a fork of a thread that has used it, as one that ran RM-Tools before has."""
    keys = {**QUIET, **busy_field(128, 0.01), "stages": "synthesis, unet", "overwrite": True}
    script = f"import rmdl_task\nfor n in (1, 2): rmdl_task.run(**{keys} | dict(workers=n, seed=n))"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120, env={**os.environ, "OMP_NUM_THREADS": "2"})
    assert "workers = 2" in Path("out/rmdl_resolved.in").read_text()


def test_a_misspelt_product_is_an_error_and_not_a_blank(monkeypatch):
    keys = write()
    maps, pixel = Maps(run(**keys)["files"]["snr"].parent, ""), np.zeros(1, int)
    assert np.isnan(maps.at("cnn_class", pixel, pixel)).all()  # a product that this run does not make
    for read in (
        maps.finite,
        maps.__contains__,
        lambda name: maps.at(name, pixel, pixel),
        Results(pixel, {}, pixel).dense,
    ):
        with pytest.raises(KeyError, match="unet_rn"):
            read("unet_rn")
    store = Results.store_detected
    monkeypatch.setattr(
        Results, "store_detected", lambda own, places, found: store(own, places, {**found, "unet_rn": np.zeros(1)})
    )
    with pytest.raises(KeyError, match="unet_rn"):
        run(**keys, out_dir="misspelt")


def test_the_component_table_holds_the_whole_name_of_any_term(monkeypatch):
    monkeypatch.setitem(TERMS, "a_term_with_a_long_name", THIN)
    dtype = runpy.run_path(results.__file__, run_name="rmdl_task.analysis.again")["COMPONENT_DTYPE"]
    assert np.array(list(TERMS), dtype["term"]).astype(str).tolist() == list(TERMS)
