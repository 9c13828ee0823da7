"""The repository's own rules."""

import ast
import re
import runpy
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LAYERS = [["faraday"], ["learning"], ["deconvolve", "classify", "baseline", "io", "figures"], ["pipeline"], ["casa"]]
BARE = {"faraday", "learning", "deconvolve", "classify"}


def test_generated_files_are_current():
    for path, text in runpy.run_path(ROOT / "docs" / "generate.py")["current_texts"]().items():
        assert path.read_text(encoding="utf-8") == text, f"{path.name} is stale: run make generated"


@pytest.mark.parametrize("package", [package for layer in LAYERS for package in layer])
def test_imports_go_one_way(package):
    rank = {name: number for number, layer in enumerate(LAYERS) for name in layer}
    for path in (ROOT / "rmdl_task" / package).glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.level == 2:
                target = node.module.split(".")[0]
                assert rank.get(target, -1) <= rank[package], path
                assert package not in BARE or target in {*BARE, "errors"}, path
            elif package in BARE and isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
                target = (getattr(node, "module", None) or node.names[0].name).split(".")[0]
                assert target in {"numpy", "scipy", "torch", "safetensors", *sys.stdlib_module_names}, path


def test_links_in_the_manual_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
