"""The options as other programs need them: CASA's task XML and a Stimela cab."""

from typing import Any
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from .options import OPTIONS, Option
from .render import as_text, describe

TASK = "rmdl"
PURPOSE = "RM synthesis, U-Net Faraday deconvolution and complexity classification"
_NUMBER_OR_TEXT = ("galactic_rm", "stokes_i_index", "cnn_spectral_index", "leakage_q", "leakage_u", "ionosphere")


def casa_type(option: Option) -> str:
    """Returns an option's type in CASA. That has no None, so a value that may be left out is a variant."""
    if (
        option.kind == "list"
        or option.per_band
        or option.name in _NUMBER_OR_TEXT
        or (option.default is None and option.kind not in ("path", "text"))
    ):
        return "any"
    return {"float": "double", "int": "int", "bool": "bool"}.get(option.kind, "string")


def casa_default(option: Option) -> Any:
    """Returns an option's default as CASA holds it: as text, unless it is a plain number or boolean."""
    if casa_type(option) in ("any", "string"):
        return ",".join(option.default) if isinstance(option.default, tuple) else as_text(option.default)
    return option.default


def _add_value(parent: Element, option: Option) -> None:
    SubElement(parent, "value", type=casa_type(option).replace("any", "string")).text = str(casa_default(option))


def _add_descriptions(parent: Element, short: str, long: str) -> None:
    # CASA's generator pastes these into Python strings without escaping them.
    for tag, text in (("shortdescription", short), ("description", long)):
        SubElement(parent, tag).text = text.replace("'", "`")


def casa_xml() -> str:
    """Returns the XML description of the CASA task, with a parameter for each option."""
    root = Element("casaxml", xmlns="http://casa.nrao.edu/schema/psetTypes.html")
    task = SubElement(root, "task", type="function", name=TASK, category="analysis")
    _add_descriptions(task, PURPOSE, f"{PURPOSE}. The parameters are the keys of an rmdl_task parset.")
    inputs = SubElement(task, "input")
    parset = Option(
        "parset",
        None,
        str,
        "path",
        "input",
        "A parset to start from; parameters that differ from their defaults overrule it",
    )
    for option in (parset, *OPTIONS.values()):
        param = SubElement(inputs, "param", type=casa_type(option), name=option.name)
        if option.shown_if:
            param.set("subparam", "true")
        _add_descriptions(param, option.meaning, describe(option))
        if casa_type(option) == "any":
            SubElement(param, "any", type="variant")
        _add_value(param, option)

    constraints = SubElement(inputs, "constraints")
    for key, shown in dict.fromkeys(option.shown_if for option in OPTIONS.values() if option.shown_if):
        when, kind = SubElement(constraints, "when", param=key), casa_type(OPTIONS[key])
        SubElement(when, "equals", type=kind, value=str(not shown if kind == "bool" else OPTIONS[key].default))
        equals = SubElement(when, "equals", type=kind, value=str(shown))
        for option in OPTIONS.values():
            if option.shown_if == (key, shown):
                _add_value(SubElement(equals, "default", param=option.name), option)
    SubElement(task, "returns", type="record")
    SubElement(task, "example").text = f'{TASK}(stokes_q="Q.image", stokes_u="U.image", phi_max=500)'
    indent(root)
    return (
        f'<?xml version="1.0" encoding="UTF-8"?>\n<!-- Made by: rmdl_tools casa-xml -->\n{tostring(root, "unicode")}\n'
    )


def _stimela_type(option: Option) -> str:
    """An option's type in Stimela. As in a parset, a list of one may be given as that one."""
    if option.kind == "list" and isinstance(option.default, bool):
        return "Union[bool, str, List[str]]"
    if option.kind == "list" or option.name in _NUMBER_OR_TEXT:
        return "Union[str, int, float, List[Union[str, int, float]]]"
    return "str" if option.kind in ("path", "text") else option.kind


def stimela_cab() -> str:
    """Returns the YAML of a Stimela cab, with an input for each option."""
    import yaml

    # Paths are plain strings, because they may be globs. No key has a default here, so that a parset's value stands.
    inputs: dict[str, dict] = {
        "parset": {"dtype": "File", "info": "A parset to start from", "policies": {"positional": True}}
    }
    inputs |= {option.name: {"dtype": _stimela_type(option), "info": describe(option)} for option in OPTIONS.values()}
    inputs["out_dir"]["default"], inputs["prefix"]["default"] = OPTIONS["out_dir"].default, ""
    outputs = {
        name: {
            "dtype": "File",
            "implicit": f"{{current.out_dir}}/{{current.prefix}}{file}",
            "must_exist": name == "manifest",
        }
        for name, file in (
            ("manifest", "rmdl_run.json"),
            ("rm_map", "unet_rm.fits"),
            ("rm_catalogue", "catalogue.fits"),
            ("report", "report.html"),
        )
    }
    policies = {"prefix": "--", "key_value": True, "explicit_true": "true", "explicit_false": "false", "repeat": ","}
    cab = {"command": "rmdl_task", "info": PURPOSE, "policies": policies, "inputs": inputs, "outputs": outputs}
    return "# Made by: rmdl_tools stimela\n" + yaml.safe_dump({"cabs": {TASK: cab}}, sort_keys=False, width=200)
