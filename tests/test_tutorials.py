"""Each tutorial's commands are run as they stand, and must print what the page shows."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

PAGES = sorted((Path(__file__).parent.parent / "docs" / "tutorials").glob("*.md"))
PROGRAMS = {"bash": ["bash", "-e", "-c"], "python": [sys.executable, "-c"]}


def assert_same_words(printed, shown):
    """Another processor's rounding can move a number's last digit, or tip a marginal source."""
    for found, expected in zip(*(re.findall(r"[^\s,]*\w", text) for text in (printed, shown)), strict=True):
        if number := re.fullmatch(r"-?\d+(?:\.(\d+))?", expected):
            assert float(found) == pytest.approx(float(expected), 0.05, 1.1 * 10 ** -len(number[1] or "")), printed
        else:
            assert found == expected, printed


@pytest.mark.programs
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_tutorial(page):
    text, printed, compared = page.read_text(encoding="utf-8"), "", 0
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        if language == "text":
            assert_same_words(printed, block)
            compared += 1
            continue
        done = subprocess.run([*PROGRAMS[language], block], env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        printed = done.stdout
    assert compared
    for figure in re.findall(r"[\w/]+\.pdf", text):
        assert Path(figure).read_bytes().startswith(b"%PDF"), figure
