import numpy as np
import pytest
import torch
from fields import assert_same_maps, busy_field, run

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]


@pytest.mark.parametrize("stages", ["unet, cnn", "rmclean, unet, cnn"], ids=["threads", "processes"])
def test_whole_run_on_a_gpu_agrees_with_the_cpu(stages, caplog):
    keys = {**busy_field(64), "stages": stages, "workers": 2, "write_cubes": True, "memory_limit": "300MB"}
    on_gpu = run(**keys, device="auto", out_dir="gpu")
    assert "on cuda" in caplog.text
    assert_same_maps(run(**{**keys, "workers": 1}), on_gpu, exact=False)


def test_qu_fits_on_a_gpu_agree_with_the_cpu():
    keys = {**busy_field(32), "stages": "unet, qufit", "qufit_models": "thin, screen, thin+thin", "workers": 1}
    there, here = (run(**keys, device=device, out_dir=device)["qufit"] for device in ("cuda", "cpu"))
    likely = here["probability"] > 0.5
    assert np.mean(np.abs(there["ln_evidence"] - here["ln_evidence"])[likely] < 0.5) > 0.98
    assert np.mean((np.abs(there["rm_1"] - here["rm_1"]) < 0.25 * (here["rm_1_hi"] - here["rm_1_lo"]))[likely]) > 0.98


def test_pooling_follows_a_run_on_a_gpu():
    keys = {**busy_field(48), "stages": "pool", "workers": 2}
    there, here = (run(**keys, device=device, out_dir=device) for device in ("cuda", "cpu"))
    given = np.isfinite(here["pool_rm"])
    assert np.mean((np.abs(there["pool_rm"] - here["pool_rm"]) < 0.2 * here["pool_rm_err"])[given]) > 0.98
