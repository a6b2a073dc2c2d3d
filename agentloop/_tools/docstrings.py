"""Splits a docstring into a tool's description and the descriptions of its parameters."""

import inspect
import re

_HEADING = r"(?:Args|Arguments|Parameters|Params)"
_INDENTED = r"(?:\n+[ \t]+.*)*"
_NUMPY_ENTRY = r"(?:[\\*\w, ]+ :.*|\S.*(?=\n[ \t]))"  # unlike prose, it has a type or a note
_PARAMETER_SECTIONS = "|".join(
    [
        rf"^(?:Keyword )?{_HEADING}:[ \t]*{_INDENTED}",  # Google
        rf"^{_HEADING}[ \t]*\n-{{3,}}(?:\n+{_NUMPY_ENTRY}{_INDENTED})*",  # NumPy
        rf"^[:@](?:param|parameter|arg|argument|type) .*{_INDENTED}",  # Sphinx and Epytext
    ]
)


def parse_docstring(docstring: str) -> tuple[str, dict[str, str]]:
    """Everything but the parameter sections stays in the description, even what follows them."""
    text = inspect.cleandoc(docstring)
    if re.match(rf"{_HEADING}:\n\S", text):  # cleandoc removed the indent of the entries
        text = text.replace("\n", "\n    ")
    if "\n" not in text and not text.startswith(":"):
        return text, {}
    sections = re.findall(_PARAMETER_SECTIONS, text, re.MULTILINE)
    if not sections:
        return text, {}
    import docstring_parser

    listing = re.sub(rf"\nKeyword {_HEADING}:", "", "\n".join(sections)).removeprefix("Keyword ")
    try:
        parameters = docstring_parser.parse(f"\n{listing}").params
    except docstring_parser.ParseError:
        return text, {}
    notes = {
        name.strip(): " ".join(parameter.description.split())
        for parameter in parameters
        for name in parameter.arg_name.split(",")
        if parameter.description
    }
    if not notes or not all(name.lstrip("\\*").isidentifier() for name in notes):
        return text, {}  # it was parsed wrongly, so give the model the original text
    rest = re.sub(_PARAMETER_SECTIONS, "", text, flags=re.MULTILINE)
    return re.sub(r"\n{3,}", "\n\n", rest).strip(), notes
