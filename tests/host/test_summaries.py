"""The sentences that the page shows for reasons, read from the source."""

import ast
import re

from onediff_comfy.graph import fallback
from onediff_comfy.runner.locate import PACK

LAYERS = ("graph", "register_comfy", "engines", "deploy", "host")
NEVER_ALONE = {"engines/oneflow/support.py"}
"""Its reasons reach the user only inside an error."""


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


def test_a_reason_with_a_remedy_and_untrusted_code_are_put_into_a_users_words():
    wanting = [
        (file, call.lineno)
        for file, call in calls()
        if file not in NEVER_ALONE and (len(call.args) > 1 or call.func.id == "Untrusted")
        if not (summary_of(call) or any(keyword.arg == "pack" for keyword in call.keywords))
    ]
    assert wanting == []


def test_no_summary_uses_our_own_terms_or_advises_doing_without_a_loader_or_saved_vram():
    texts = [text for name, text in vars(fallback).items() if name.isupper()]
    for summary in filter(None, (summary_of(call) for _, call in calls())):
        texts.append("".join(part.value for part in ast.walk(summary) if isinstance(part, ast.Constant)))
    terms = r"\b(block|(?<!cuda-)graph|tensor|kernel|fuse|replay|record|capture|hook|forward)"
    terms += r"|lowvram|(remove|bypass)[^.]*load"
    assert len(list(filter(None, texts))) > 30
    assert [text for text in texts if re.search(terms, text, re.IGNORECASE)] == []
