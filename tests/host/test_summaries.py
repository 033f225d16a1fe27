"""Checks the user-facing summaries of fallback reasons, by parsing the source."""

import ast
import re

from onediff_comfy.graph import fallback
from onediff_comfy.runner.locate import PACK

LAYERS = ("graph", "register_comfy", "engines", "deploy", "host")
ONLY_IN_ERRORS = {"engines/oneflow/support.py"}
"""Files whose reasons reach the user only inside an error message, and so need no summary."""


def calls():
    for file in (file for layer in LAYERS for file in (PACK / layer).rglob("*.py")):
        for call in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(call, ast.Call) and getattr(call.func, "id", "") in (
                "Reason",
                "Fallback",
                "Untrusted",
                "Note",
            ):
                yield file.relative_to(PACK).as_posix(), call


def summary_of(call):
    given = [keyword.value for keyword in call.keywords if keyword.arg == "summary"]
    return next(iter(call.args[1:] if call.func.id == "Note" else given), None)


def test_reasons_with_a_remedy_or_for_untrusted_code_have_a_summary():
    missing = [
        (file, call.lineno)
        for file, call in calls()
        if file not in ONLY_IN_ERRORS and (len(call.args) > 1 or call.func.id == "Untrusted")
        if not (summary_of(call) or any(keyword.arg == "pack" for keyword in call.keywords))
    ]
    assert missing == []


def test_no_summary_uses_internal_terms_or_advises_dropping_a_loader_or_lowvram():
    texts = [text for name, text in vars(fallback).items() if name.isupper()]
    for summary in filter(None, (summary_of(call) for _, call in calls())):
        texts.append("".join(part.value for part in ast.walk(summary) if isinstance(part, ast.Constant)))
    terms = r"\b(block|(?<!cuda-)graph|tensor|kernel|fuse|replay|record|capture|hook|forward)"
    terms += r"|lowvram|(remove|bypass)[^.]*load"
    assert len(list(filter(None, texts))) > 30
    assert [text for text in texts if re.search(terms, text, re.IGNORECASE)] == []
