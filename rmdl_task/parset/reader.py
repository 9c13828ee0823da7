"""Reading a parset, and what overrules it on the command line or in Python."""

import argparse
import difflib
import re
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import configargparse

from ..errors import InputError
from ..version import VERSION
from .options import OPTIONS, SECTIONS, Option, Settings
from .render import as_text, describe, template
from .values import IN_QUOTES, unquote

MAX_PARSET_BYTES = 1_000_000
# A quote opens only at the start of a value or an item, since it is also an apostrophe and the mark of arcseconds.
_LINE = re.compile(rf"([\w -]+?)\s*=\s*((?:(?<![^\s,=\[(]){IN_QUOTES}|[^#])*)(?:#.*)?")
_HEADING = re.compile(r"(\[[^]=]*\])?\s*([#;].*)?")
_NONE_IS_A_VALUE = ("galactic_rm", "psf", "background", "field_calibration", "out_dir")


def known_key(typed: str, where: str) -> str:
    """Returns the option that a typed key names. Raises `InputError`, with the nearest one, if there is none."""
    key = typed.strip().lower().replace("-", "_")
    if key not in OPTIONS:
        starting = [name for name in OPTIONS if key and name.startswith(key)]
        nearest = (starting or difflib.get_close_matches(key, OPTIONS, 1, cutoff=0))[0]
        raise InputError(
            f"{where}: unknown key {typed.strip()!r}. Did you mean {nearest}? rmdl_task --template lists every key."
        )
    return key


def _once_each(entries: Iterable[tuple[str, str, str]]) -> OrderedDict[str, str]:
    """Collects (typed key, value, where it stands) by key. Raises `InputError` for a key that is given twice."""
    by_key: OrderedDict[str, str] = OrderedDict()
    for typed, value, where in entries:
        key = known_key(typed, where)
        if key in by_key:
            raise InputError(f"{where}: {key} is given twice, as {by_key[key]!r} and {value!r}. Keep one.")
        by_key[key] = value
    return by_key


class ParsetFileParser(configargparse.ConfigFileParser):
    """The reader of parset files. ConfigArgParse's own misreads empty values, bare lists and repeated keys."""

    def get_syntax_description(self) -> str:
        return ""

    def parse(self, stream: Any) -> OrderedDict[str, str]:
        entries = []
        for number, line in enumerate(stream.read().splitlines(), 1):
            if _HEADING.fullmatch(line.strip()):
                continue
            if not (match := _LINE.fullmatch(line.strip())):
                raise InputError(
                    f"parset line {number} is not 'key = value': {line.strip()[:60]!r}. "
                    "A parset is UTF-8 text; # starts a comment."
                )
            entries.append((match[1], match[2].strip(), f"parset line {number}"))
        return _once_each(entries)


class _Parser(configargparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See rmdl_task --help.")


class _PrintTemplate(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        print(template(), end="")
        parser.exit()


def make_parser() -> configargparse.ArgumentParser:
    """Builds the parser that merges the parset with what overrules it, converts each value, and writes the help."""
    parser = _Parser(
        prog="rmdl_task",
        usage="rmdl_task parset.in [key=value ...] [--key value ...]\n       rmdl_task --template > parset.in",
        description="RM synthesis, RMCLEAN, U-Net deconvolution and complexity classification. "
        "The command line overrules the parset. rmdl_tools has the demo, the injection test and other helpers.",
        config_file_parser_class=ParsetFileParser,
        add_config_file_help=False,
        allow_abbrev=False,
    )
    parser.add_argument(
        "--template", action=_PrintTemplate, nargs=0, default=argparse.SUPPRESS, help="print a parset with every key"
    )
    parser.add_argument("--version", action="version", version=VERSION)
    for section, options in SECTIONS.items():
        group = parser.add_argument_group(section)
        for option in options:
            # The parser converts a default that is text too, and an empty one comes out as the option's own.
            group.add_argument(
                f"--{option.name}",
                type=partial(_convert, option),
                default="",
                metavar=option.kind.upper(),
                help=describe(option),
            )
    return parser


def _convert(option: Option, typed: str) -> Any:
    if option.kind != "path":
        typed = typed.replace("\u00a0", " ")
    # A list of quoted items starts and ends with a quote too.
    text = typed.strip() if option.kind == "list" and len(re.findall("[\"']", typed)) > 2 else unquote(typed.strip())
    unset = not text or (text.lower() == "none" and option.name not in _NONE_IS_A_VALUE)
    if unset or (text.lower() == "auto" and option.default is None and option.kind != "path"):
        return option.parse(option.default) if option.kind == "path" and option.default else option.default
    try:
        if not text.replace("\t", " ").isprintable():
            raise ValueError("one line of printable UTF-8 text")
        return option.parse(text)
    except ValueError as error:
        raise InputError(f"{option.name} = {text[:200]!r} is refused: it must be {error}.") from None


def _read_text(parset: Path) -> str:
    try:
        if parset.stat().st_size > MAX_PARSET_BYTES:
            raise InputError(
                f"{parset} is over 1 MB, so it is not a parset. Name data files inside one; see rmdl_task --template."
            )
        return parset.read_text(encoding="utf-8-sig", errors="surrogateescape")
    except OSError as error:
        raise InputError(
            f"The parset {parset} cannot be read: {error.strerror}. rmdl_task --template prints one to start from."
        ) from None


def _settings(parset: str | Path | None, overrides: Iterable[tuple[str, str, str]]) -> Settings:
    arguments = [f"--{key}={value or ' '}" for key, value in _once_each(overrides).items()]
    contents = _read_text(Path(parset).expanduser()) if parset else ""
    return Settings(**vars(make_parser().parse_args(arguments, config_file_contents=contents, env_vars={})))


def read_settings(parset: str | Path | None = None, overrides: Mapping[str, Any] | None = None) -> Settings:
    """Reads the settings from a parset file, and from Python values that overrule it.

    Args:
        parset: The path, or None for the defaults.
        overrides: Values by key: text as in a parset, or numbers, booleans, paths or lists.

    Raises:
        InputError: If a key or a value is refused.
    """
    return _settings(parset, ((key, as_text(value), "argument") for key, value in (overrides or {}).items()))


def read_command_line(arguments: list[str]) -> Settings:
    """Reads the settings from the arguments of `rmdl_task`. Raises `InputError`.

    argparse would take a value such as -1e-05 for an option, so keys are paired with their values here.
    """
    parset, overrides, rest = None, [], iter(arguments)
    for argument in rest:
        if argument in ("-h", "--help", "--version", "--template"):
            make_parser().parse_args([argument])
        key, equals, value = argument.removeprefix("--").partition("=")
        if argument.startswith("--") and not equals:
            value = next(rest, "--")
            if value.startswith("--"):
                raise InputError(f"--{known_key(key, 'command line')} needs a value, as in --overwrite true.")
        elif not equals or Path(argument).is_file():
            if parset:
                raise InputError(
                    f"Only one parset is read, but {argument!r} follows {parset!r}. "
                    "Write key=value, and quote globs and lists."
                )
            parset = argument
            continue
        overrides.append((key, value, "command line"))
    return _settings(parset, overrides)
