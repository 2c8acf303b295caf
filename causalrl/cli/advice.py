"""The library's advice, in the command's terms: `stages={'x': 'all'}` becomes `--stages x=all`."""

import ast
import re
import shlex
from collections.abc import Collection
from typing import Any

_TEXT = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
_LITERAL = rf"""{_TEXT}|\{{(?:{_TEXT}|[^{{}}'"])*\}}|True|False|None|-?\d+(?:\.\d+)?"""
_RANGE = re.compile(r"range\((\d{1,5}), (\d{1,5})\)(?=}$)")
_CALL = r"\w+\([^()]*\)"
# Quoted text is the user's, and a call is meant as Python. They are matched to be passed over.
_KEYWORD = re.compile(rf"(?<!\w)(?:{_TEXT}|{_CALL}|(?P<keyword>\w+)=(?!=)(?P<value>{_LITERAL})?)")


def _value(text: str) -> Any:
    """The value that a piece of advice spells out. A long run of stages is given as a range."""
    listed = _RANGE.sub(lambda ends: str(list(range(int(ends[1]), int(ends[2])))), text)
    return ast.literal_eval(listed)


def _option(keyword: str, value: Any) -> str:
    """The option that passes this value to a keyword, as it is typed in a shell."""
    name = keyword.replace("_", "-")
    if value is None:
        return f"no --{name}"
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no-{name}"
    if not isinstance(value, dict):
        return shlex.join([f"--{name}", str(value)])
    pairs = []
    for key, entry in value.items():
        entries = entry if isinstance(entry, list | tuple) else [entry]
        pairs.append(f"{key}={','.join(map(str, entries))}")
    return shlex.join([f"--{name}", *pairs])


def with_options(message: str, keywords: Collection[str]) -> str:
    """A message in which each of these keywords is spelt as its option."""

    def respell(match: re.Match) -> str:
        keyword = match["keyword"]
        if keyword not in keywords:
            return match[0]
        if not match["value"]:
            return f"--{keyword.replace('_', '-')}"
        try:
            return _option(keyword, _value(match["value"]))
        except (SyntaxError, ValueError):  # Such as a list that was cut short.
            return match[0]

    return _KEYWORD.sub(respell, message)
