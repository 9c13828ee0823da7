"""No tool replaces a file that the tools did not write."""

from pathlib import Path

from fields import X, Y, run, write

from rmdl_task.cli import tools


def test_the_tools_replace_only_their_own_files(capsys):
    run(**write(), stages="unet, qufit", qufit_models="thin", region=[X - 1, Y - 1, X + 1, Y + 1])
    Path("mine.png").write_text("mine")
    Path("link.png").symlink_to("Q.fits")
    Path("rmdl_injection").mkdir()
    Path("rmdl_injection/injection.md").write_text("notes")
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    for arguments in (
        ["plot", "out", "1 1", "--samples", "Q.fits"],
        ["plot", "out", "1 1", "--samples", "out/snr.fits"],
        ["plot", "out", "1 1", "--output", "mine"],
        ["map", "out", "snr", "--output", "link.png"],
        ["inject", "out"],
    ):
        assert tools(arguments) == 2 and "would replace" in capsys.readouterr().err
    assert before == {path: path.read_bytes() for path in before}
    again = ["map", "out", "snr", "--output", "snr.png"]
    assert tools(again) == tools(again) == 0
    Path("snr.png").write_text("retouched")
    assert tools(again) == 2
