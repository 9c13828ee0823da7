"""parsets/slurm.yaml, with a stand-in for Slurm that runs its jobs on this machine's loopback address."""

import os
import subprocess
import time
from pathlib import Path

import pytest
import yaml
from fields import assert_same_maps, run, write

from rmdl_task.driver.execute import execute
from rmdl_task.errors import RunError
from rmdl_task.parset.reader import read_settings

pytestmark = pytest.mark.programs
# A job's number is that of its process group. The first $SHORT_JOBS are killed $WALLTIME seconds after a tile begins.
SBATCH = """#!/bin/bash
cp "$1" "job.$$"
setsid bash "job.$$" >/dev/null 2>&1 &
job=$!
echo $job >>jobs
if [ "$(wc -l <jobs)" -le "$SHORT_JOBS" ]; then
    (while kill -0 $job && [ ! -e "began.$job" ]; do sleep 0.1; done
     sleep $WALLTIME; kill -$SIGNAL -- -$job) &>/dev/null &
fi
echo "Submitted batch job $job"
"""
SCANCEL = "#!/bin/bash\ngrep -qx $1 jobs && kill -KILL -- -$1\n"


@pytest.fixture
def slurm(monkeypatch):
    import dask
    import distributed  # noqa: F401 (its settings must be there before one is changed)

    def cluster(processes, adapt, short_jobs=0, walltime_s=1, signal="KILL"):
        described = yaml.safe_load((Path(__file__).parent.parent / "parsets" / "slurm.yaml").read_text())
        loopback = {"host": "127.0.0.1", "dashboard_address": None}
        described["cluster_kwargs"] |= {"cores": processes, "processes": processes, "scheduler_options": loopback}
        described["cluster_kwargs"]["worker_extra_args"] = ["--host", "127.0.0.1", "--no-dashboard"]
        described["cluster_kwargs"]["worker_extra_args"] += ["--dashboard-address", "127.0.0.1:0"]
        Path("slurm.yaml").write_text(yaml.safe_dump(described | {"adapt_kwargs": adapt}))
        for name, value in {"SHORT_JOBS": short_jobs, "WALLTIME": walltime_s, "SIGNAL": signal}.items():
            monkeypatch.setenv(name, str(value))
        return read_settings(None, {"scheduler": "slurm.yaml"})

    for name, text in (("sbatch", SBATCH), ("scancel", SCANCEL)):
        Path(name).write_text(text)
        Path(name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}:{os.environ['PATH']}")
    with dask.config.set({"distributed.deploy.lost-worker-timeout": "2s"}):
        yield cluster
    for job in jobs():
        subprocess.run(["scancel", job], capture_output=True)


def jobs():
    return Path("jobs").read_text().split()


def work(settings, tiles, seconds):
    """The job that finished each tile."""

    def tile(_):
        Path(f"began.{os.getpgrp()}").touch()
        time.sleep(seconds)
        return str(os.getpgrp())

    return [job for _, job in execute(tile, range(tiles), settings)]


@pytest.mark.parametrize(
    ("processes", "adapt", "signal"), [(2, {"minimum_jobs": 1, "maximum_jobs": 1}, "TERM"), (1, None, "KILL")]
)
def test_a_job_that_reaches_its_walltime_is_replaced(slurm, processes, adapt, signal):
    done_by = work(slurm(processes, adapt, short_jobs=1, signal=signal), 24, 0.3)
    assert len(done_by) == 24 and done_by[0] == jobs()[0] and done_by[-1] == jobs()[-1] != jobs()[0]


def test_tiles_that_outlast_every_job_end_the_run(slurm):
    with pytest.raises(RunError, match="walltime"):
        work(slurm(1, None, short_jobs=99, walltime_s=0, signal="TERM"), 2, 60)
    assert len(jobs()) <= 5


def test_an_adaptive_cluster_grows(slurm):
    done_by = work(slurm(1, {"minimum_jobs": 0, "maximum_jobs": 3}), 60, 0.4)
    assert len(jobs()) == 3 and len(set(done_by)) > 1


def test_pool_uses_the_same_jobs(slurm):
    keys = write() | {"stages": "unet, pool"}
    assert_same_maps(run(**keys, scheduler=slurm(1, None).scheduler), run(**keys, out_dir="serial"))
    assert len(jobs()) == 1
