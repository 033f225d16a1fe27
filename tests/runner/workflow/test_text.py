"""Tests the expansion of comments and choices in prompts, and of patterns in file names."""

from datetime import datetime

import pytest

from onediff_comfy.runner.workflow.text import expand_file_name, expand_prompt


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a (cat:1.2) | 猫 }", "a (cat:1.2) | 猫 }"),
        ("a {red|blue} {big {cat|dog}|mouse}!", "a red big cat!"),
        ("{a|{b|c}d|e}f", "af"),
        (r"\{a\|b\} \(c\)", r"{a|b} \(c\)"),
        ("one // note\ntwo /* a\nb */three", "one \ntwo three"),
        ("never /* closed", "never /* closed"),
    ],
)
def test_prompt(text, expected):
    assert expand_prompt(text) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("%date:yyyy-MM-dd%/%date:yy_M_d hhmmss%", "2031-02-03/31_2_3 040506"),
        ("%Loader.name%", "_a_b"),
        ("%Loader.absent% %width% 100%", "%Loader.absent% %width% 100%"),
    ],
)
def test_file_name(text, expected):
    widgets = {("Loader", "name"): "/a\\b"}
    assert expand_file_name(text, lambda *key: widgets.get(key), datetime(2031, 2, 3, 4, 5, 6)) == expected
