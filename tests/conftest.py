import logging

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


@pytest.fixture(autouse=True)
def every_figure_is_drawn(caplog):
    """A run goes on when a figure fails, so any test that draws one must look for that. `caplog.clear()` forgives."""
    yield
    errors = [record.getMessage() for record in caplog.get_records("call") if record.levelno >= logging.ERROR]
    assert not [text for text in errors if "could not be drawn" in text]
