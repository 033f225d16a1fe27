"""Reproduces the page's expansion of text widgets when it queues a workflow."""

import re
from collections.abc import Callable
from datetime import datetime
from typing import Any

_COMMENT = re.compile(r"//.*|/\*(?s:.*?)(\*/|\Z)")
_PROMPT_TOKEN = re.compile(r"[^\\{|}]+|\\.|.", re.DOTALL)
_PATTERN = re.compile(r"%([^%]+)%")
_DATE_FIELD = re.compile(r"yyyy|yy|MM?|dd?|hh?|mm?|ss?")
_NOT_IN_FILE_NAMES = re.compile(r'[\x00-\x1f\x7f"*/:<>?\\|]')


def expand_prompt(text: str) -> str:
    """Drops comments and resolves each {a|b}. The page picks at random; we take the first, so that runs repeat."""
    text = _COMMENT.sub(lambda match: match[0] if match[1] == "" else "", text)  # An unclosed /* is plain text.
    kept: list[str] = []
    depth = 0
    skipping_from = None  # The depth of the braces whose first choice has ended.
    for token in _PROMPT_TOKEN.findall(text):
        if token == "{":
            depth += 1
        elif token == "}" and depth:
            skipping_from = None if skipping_from == depth else skipping_from
            depth -= 1
        elif token == "|" and depth:
            skipping_from = skipping_from or depth
        elif skipping_from is None:
            kept.append(token[1] if token in ("\\{", "\\}", "\\|") else token)
    return "".join(kept)


def expand_file_name(text: str, widget: Callable[[str, str], Any], now: datetime) -> str:
    """Fills in %date:yyyy-MM-dd% and %Node.widget%. `widget` returns None for a widget that does not exist."""
    fields = {"y": now.year, "M": now.month, "d": now.day, "h": now.hour, "m": now.minute, "s": now.second}

    def date_field(match: re.Match[str]) -> str:
        return str(now.year % 100 if match[0] == "yy" else fields[match[0][0]]).zfill(len(match[0]))

    def fill(match: re.Match[str]) -> str:
        parts = match[1].split(".")
        if len(parts) != 2:
            return _DATE_FIELD.sub(date_field, parts[0][5:]) if parts[0].startswith("date:") else match[0]
        value = widget(*parts)
        if value is None:
            return match[0]
        return _NOT_IN_FILE_NAMES.sub("_", str(value).lower() if isinstance(value, bool) else str(value))

    return _PATTERN.sub(fill, text)
