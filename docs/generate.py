"""Rewrites the files and tables that are made from the options, the products and the docstrings: `make generated`."""

import inspect
import re
from pathlib import Path

from docstring_parser import google

import rmdl_task
from rmdl_task.faraday.flags import MEANINGS
from rmdl_task.outputs.products import reference_table
from rmdl_task.parset.external import casa_xml
from rmdl_task.parset.render import reference_tables

ROOT = Path(__file__).parent.parent


def with_tables(path, **tables):
    text = path.read_text(encoding="utf-8")
    for name, table in tables.items():
        start, end = f"<!-- generated: {name} -->\n", "<!-- end -->"
        (old,) = re.findall(f"{start}.*?{end}", text, re.DOTALL)
        text = text.replace(old, f"{start}{table}{end}")
    return text


def _cell(text):
    return " ".join(text.split()).replace("|", "\\|")


def _entry(name, thing):
    """One public function or exception, from its signature and docstring."""
    doc, lines = google.parse(inspect.getdoc(thing)), [f"## `rmdl_task.{name}`", ""]
    if inspect.isclass(thing):
        return [*lines, f"A subclass of `{thing.__base__.__name__}`. {doc.description}", ""]
    parameters = inspect.signature(thing).parameters.values()
    described = {name.strip(" *") for argument in doc.params for name in argument.arg_name.split(",")}
    assert described == {parameter.name for parameter in parameters}, f"the docstring of {name} is stale"
    bare = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])
    lines += [f"    {name}{bare}", "", doc.description.strip(), "", "| Argument | Meaning |", "|---|---|"]
    lines += [f"| `{argument.arg_name}` | {_cell(argument.description)} |" for argument in doc.params]
    lines += ["", f"**Returns:** {_cell(doc.returns.description)}"] if doc.returns else []
    for error in doc.raises:
        lines += ["", f"**Raises `{error.type_name}`:** {_cell(error.description)}"]
    return [*lines, ""]


def python_reference():
    things = {name: getattr(rmdl_task, name) for name in rmdl_task.__all__ if name != "__version__"}
    ordered = sorted(things.items(), key=lambda pair: (inspect.isclass(pair[1]), inspect.getsourcelines(pair[1])[1]))
    return "\n".join(line for pair in ordered for line in _entry(*pair))


def current_texts():
    flags = "| Value | Name | Meaning |\n|---|---|---|\n"
    flags += "".join(f"| {flag.value} | `{flag.name}` | {meaning} |\n" for flag, meaning in MEANINGS.items())
    parset, products, reference = (
        ROOT / "docs" / "reference" / f"{page}.md" for page in ("parset", "products", "python")
    )
    return {
        ROOT / "xml" / "rmdl.xml": casa_xml(),
        parset: with_tables(parset, keys=reference_tables()),
        products: with_tables(products, products=reference_table(), flags=flags),
        reference: with_tables(reference, python=python_reference()),
    }


if __name__ == "__main__":
    for path, text in current_texts().items():
        path.write_text(text, encoding="utf-8")
