"""Each tutorial's commands are run as they stand, and must print what the page shows."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

PAGES = sorted((Path(__file__).parent.parent / "docs" / "tutorials").glob("*.md"))
PROGRAMS = {"bash": ["bash", "-e", "-c"], "python": [sys.executable, "-c"]}


def words(text):
    """With numbers as numbers, and without a table's rules."""
    return [float(word) if re.fullmatch(r"-?[\d.]+", word) else word for word in re.findall(r"[^\s,]*\w", text)]


@pytest.mark.programs
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_tutorial(page):
    text, printed, compared = page.read_text(encoding="utf-8"), "", 0
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        if language == "text":
            # Another processor's rounding can move the last digit, or tip a marginal source.
            assert words(printed) == pytest.approx(words(block), rel=0.05, abs=0.11), printed
            compared += 1
            continue
        done = subprocess.run([*PROGRAMS[language], block], env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        printed = done.stdout
    assert compared
    for figure in re.findall(r"[\w/]+\.pdf", text):
        assert Path(figure).read_bytes().startswith(b"%PDF"), figure
