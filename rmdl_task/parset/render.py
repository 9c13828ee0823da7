"""Settings and options as text: the template, the resolved parset and the reference page."""

import re
from pathlib import Path
from typing import Any

from ..version import VERSION
from .options import SECTIONS, Option, Settings
from .values import quote


def as_text(value: Any) -> str:
    """Writes a value as a parset holds it, such that reading it back gives the same."""
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if hasattr(value, "tolist"):
        return as_text(value.tolist())
    if isinstance(value, list | tuple):
        return f"[{', '.join(_quoted(item, ',#') for item in value)}]" if value else ""
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def _quoted(value: Any, marks: str = "#") -> str:
    """The value as text, in quotes if it holds one of these `marks` or a parset would change it in another way."""
    text = as_text(value)
    changed = re.search(rf"""[{marks}]|^\s|\s$|(?<![^\s=\[(])["'\u201c\u2018]""", text)
    return quote(text) if changed and isinstance(value, str | Path) else text


def default_text(option: Option) -> str:
    return as_text(option.default) or option.unset


def describe(option: Option) -> str:
    """Returns an option's help: its meaning, unit and default."""
    unit, default = f" ({option.unit})" if option.unit else "", default_text(option)
    return (
        f"{option.meaning}{unit}."
        + " Several bands take a list." * option.per_band
        + (f" Default: {default}." if default else "")
    )


def template() -> str:
    """Returns a parset with every key at its default, each under its help."""
    lines = ["# rmdl_task parset. An empty value means the default."]
    for section, options in SECTIONS.items():
        lines += ["", f"[{section}]"]
        for option in options:
            lines += [f"# {describe(option)}", f"{option.name} = {as_text(option.default)}".rstrip()]
    return "\n".join(lines) + "\n"


def parset_text(settings: Settings) -> str:
    """Returns the text of a parset that repeats a run with these settings."""
    lines = [f"# The settings as rmdl_task {VERSION} resolved them. This file repeats the run."]
    for section, options in SECTIONS.items():
        lines += ["", f"[{section}]"]
        lines += [f"{option.name} = {_quoted(getattr(settings, option.name))}".rstrip() for option in options]
    return "\n".join(lines) + "\n"


def reference_tables() -> str:
    """Returns the manual's tables of the keys, in Markdown."""
    lines = []
    for section, options in SECTIONS.items():
        lines += [f"### {section}", "", "| Key | Default | Unit | Meaning |", "|---|---|---|---|"]
        for option in options:
            default = f"`{as_text(option.default)}`" if as_text(option.default) else option.unset
            lines.append(f"| `{option.name}` | {default} | {option.unit} | {option.meaning} |")
        lines.append("")
    return "\n".join(lines)
