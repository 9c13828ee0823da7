"""What release 0.1.0 wrote still opens: its models, its parsets and its finished folders.

`stored/0.1.0.zip` holds that release's runs on `busy_field(16, 0.6)` and on one text spectrum, made in /tmp/stored.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
from astropy.io import fits
from astropy.table import Table

import rmdl_task
from rmdl_task.cli import tools


@pytest.fixture(autouse=True)
def stored(isolated):
    shutil.unpack_archive(Path(__file__).parent / "stored" / "0.1.0.zip", ".")
    for parset in Path().glob("*/rmdl_resolved.in"):
        parset.write_text(parset.read_text().replace("/tmp/stored", str(Path.cwd())))


@pytest.mark.parametrize(("folder", "models"), [("images", "adapted"), ("paper_run", "paper")])
def test_stored_parsets_and_models_give_their_answers(folder, models, caplog):
    files = rmdl_task.run(f"{folder}/rmdl_resolved.in", out_dir="again")
    assert caplog.text.count(f"Using the model {Path(models).absolute()}") == 2
    for name, tolerance in (("unet_rm", 0.5), ("cnn_p_complex", 0.05)):
        difference = np.abs(fits.getdata(files[name]) - fits.getdata(f"{folder}/{name}.fits"))
        assert np.nanpercentile(difference, 90) < tolerance, name


def test_stored_folders_can_be_revisited_and_replaced():
    assert tools(["plot", "images", "3 3"]) == tools(["plot", "spectra", "thin"]) == 0
    before = Table.read("spectra/spectra.fits")
    with pytest.raises(rmdl_task.InputError, match="overwrite = true"):
        rmdl_task.run("spectra/rmdl_resolved.in", phi_max=200)
    after = Table.read(rmdl_task.run("spectra/rmdl_resolved.in", phi_max=200, overwrite=True)["spectra"])
    assert set(before.colnames) <= set(after.colnames)
    assert after["unet_rm"][0] == pytest.approx(before["unet_rm"][0], abs=0.01)
