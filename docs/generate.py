"""Rewrites the files and tables that are made from the options and the products: `make generated`."""

import re
from pathlib import Path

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


def current_texts():
    flags = "| Value | Name | Meaning |\n|---|---|---|\n"
    flags += "".join(f"| {flag.value} | `{flag.name}` | {meaning} |\n" for flag, meaning in MEANINGS.items())
    parset, products = ROOT / "docs" / "parset.md", ROOT / "docs" / "products.md"
    return {
        ROOT / "xml" / "rmdl.xml": casa_xml(),
        parset: with_tables(parset, keys=reference_tables()),
        products: with_tables(products, products=reference_table(), flags=flags),
    }


if __name__ == "__main__":
    for path, text in current_texts().items():
        path.write_text(text, encoding="utf-8")
