import pytest
import torch
from fields import assert_same_maps, busy_field, run


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
@pytest.mark.parametrize("stages", ["unet, cnn", "rmclean, unet, cnn"], ids=["threads", "processes"])
def test_whole_run_on_a_gpu_agrees_with_the_cpu(stages, caplog):
    keys = {**busy_field(64), "stages": stages, "workers": 2, "write_cubes": True, "memory_limit": "100MB"}
    on_gpu = run(**keys, device="auto", out_dir="gpu")
    assert "on cuda" in caplog.text
    assert_same_maps(run(**{**keys, "workers": 1}), on_gpu, exact=False)
