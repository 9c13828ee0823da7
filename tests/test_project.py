"""The repository's own rules."""

import ast
import re
import runpy
import sys
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

from rmdl_task.analysis import stages
from rmdl_task.analysis.stages.stage import MapStage, Stage
from rmdl_task.parset import values

ROOT = Path(__file__).parent.parent
# Each may import those before it.
LAYERS = ["errors", "version", "runtime", "faraday", "imaging", "networks", "parset", "analysis", "inputs", "outputs"]
LAYERS += ["driver", "tools", "make_weights", "task", "casa", "cli", "__main__", "__init__"]
BARE = {"errors", "faraday", "imaging", "networks", "make_weights"}


def test_generated_files_are_current():
    for path, text in runpy.run_path(ROOT / "docs" / "generate.py")["current_texts"]().items():
        assert path.read_text(encoding="utf-8") == text, f"{path.name} is stale: run make generated"


def imports():
    """Each module's own and outside imports, wherever in its file they stand."""
    paths = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in ROOT.glob("rmdl_task/**/*.py")}
    for module, path in paths.items():
        own, outside = set(), set()
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                outside |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                outside.add(node.module)
            elif isinstance(node, ast.ImportFrom):
                base = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
                for alias in node.names:
                    names = f"{base}.{alias.name}", f"{base}.{alias.name}.__init__", base, f"{base}.__init__"
                    own.add(next(name for name in names if name in paths))
        yield module, own, outside


def test_imports_go_one_way():
    graph = {}
    for module, own, outside in imports():
        graph[module], layer = own, module.split(".")[1]
        layers, libraries = {name.split(".")[1] for name in own}, {name.split(".")[0] for name in outside}
        assert all(LAYERS.index(other) <= LAYERS.index(layer) for other in layers), module
        assert not any({"externals", "extern", "_vendor"} & set(name.split(".")) for name in outside), module
        assert "rmdl_task" not in libraries, module
        if layer in BARE:
            assert layers <= BARE, module
            assert libraries <= {"numpy", "scipy", "torch", "safetensors", *sys.stdlib_module_names}, module
    assert len(list(TopologicalSorter(graph).static_order())) == len(graph)  # it raises on a circle


def test_every_stage_of_the_parset_has_a_class():
    assert tuple(stages.STAGES) == values.STAGES
    for name in values.STAGES:
        assert issubclass(stages.stage_class(name), MapStage if name in values.MAP_STAGES else Stage)


def test_links_in_the_manual_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]:
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text(encoding="utf-8")):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name}: {name}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8").lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in anchors, f"{page.name}: {name}#{anchor}"
