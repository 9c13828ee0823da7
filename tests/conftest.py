import pytest
import torch


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test runs in its own folder, with its own astropy cache and no way to the real Galactic map."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / ".cache" / "astropy").mkdir(parents=True)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))
    monkeypatch.setenv("ASTROPY_CACHE_DIR", str(tmp_path / ".cache" / "astropy"))
    monkeypatch.setenv("RMDL_GALACTIC_URL", (tmp_path / "no map here").as_uri())
    torch.set_num_threads(1)
