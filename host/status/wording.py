"""Turns a report, or a run's failure, into the text that the page shows.

Everything but `details` is for a user who knows ComfyUI and nothing of how this pack works.
"""

import re
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ...deploy.backends import NoEngine
from ...deploy.report import SLOWER_ON_CPU, Report, Verdict, duration
from ...graph.fallback import Note, Reason, Untrusted

_PACK = Path(__file__).resolve().parents[2]
_FRAME = re.compile(r'\s*File "(.+?)", line \d+')
_UNUSED = {
    "UNet": "No sampler called it. A later node may have put another in its place.",
    "ControlNet": "Its strength may be 0, or a later node may have put another in its place.",
    "Upscaler": "Nothing was upscaled with it.",
    "VAE": "Nothing was encoded or decoded with it.",
}
_OWN_CODE = "OneDiff cannot speed up {} of this model's code, and no setting changes that."
_CALLED_LAYERS = "Its quantised, streamed or custom layers run at their usual speed. The work between them is sped up."
_MIN_CALLED_SHARE = 0.1
"""The fraction of a model's FLOPs in called layers from which the status mentions them."""


class Line(NamedTuple):
    text: str
    tone: Literal["good", "warning", "error", "plain", "quiet"] = "plain"


def headline(report: Report, subject: str, seconds: float | None = None) -> Line:
    """Returns the verdict line. `seconds` is the wall time of the node that called the model."""
    text, times = f"{report.verdict.value.capitalize()}: {subject}", ", ".join(report.times())
    if seconds is not None:
        text += f", which took {duration(seconds)}"
    return Line(f"{text} ({times})" if times else text, "good" if report.verdict is Verdict.SPED_UP else "warning")


def problems(report: Report) -> list[Line]:
    """Returns the lines that say why blocks, or the whole model, fell back to stock code."""
    texts = [f"{SLOWER_ON_CPU}. It is for testing only."] if report.is_slower_than_stock else []
    summaries = [_summary(reason) for reason in report.reasons]
    texts += filter(None, summaries)
    if not all(summaries):
        texts.append(_OWN_CODE.format("some" if report.replays else "any"))
    return [Line(text) for text in dict.fromkeys(texts)]


def explanation(report: Report) -> list[Line]:
    """Returns the lines under a headline. Any verdict other than "Sped up" has at least one."""
    texts = [line.text for line in problems(report)]
    if report.work_in_called_layers >= _MIN_CALLED_SHARE:
        texts.append(_CALLED_LAYERS)
    notes = [note for note in sorted(report.notes) if isinstance(note, Note)]
    is_explained = texts or any(note.costs_speed or report.stock_calls for note in notes)
    if report.verdict is not Verdict.SPED_UP and not is_explained:
        texts.append(_OWN_CODE.format("most" if report.verdict is Verdict.NOT else "some"))
    texts += [note.summary for note in notes]
    if report.opaque:
        packs = ", ".join(sorted(report.opaque_packs))
        subject = f"Code from {packs}" if packs else f"The patch {', '.join(sorted(report.opaque))}"
        texts.append(f"{subject} takes full effect, at its usual speed.")
    return [Line(text) for text in dict.fromkeys(texts)]


def details(report: Report, subject: str) -> list[str]:
    lines = [f"{subject} ran on stock code."]
    if report.engine != "stock":
        lines = [f"{subject}, on the {report.engine} engine: {report.share()}; {report.block_counts()}."]
    if report.joined:
        lines.append(f"{report.joined} of its {report.calls:.0f} calls ran as a full graph.")
    for name, patches in ("Patches inside the graphs", report.converted), ("Run as Python", report.opaque):
        lines += [f"{name}: {', '.join(sorted(patches))}."] if patches else []
    for reason, blocks in report.reasons.items():
        lines.append(f"Stock code because {reason}" + (f": {', '.join(sorted(blocks))}." if blocks else "."))
    return lines + [_sentence(note[0].upper() + note[1:]) for note in sorted(report.notes)]


def unreached(title: str, seconds: float, pack: str | None, *, could_be_wired: bool) -> list[Line]:
    """Returns the lines for a slow node in which we accelerated no model."""
    node = f"this node from {pack}" if pack else "this node"
    why = f"OneDiff cannot speed up {node}."
    if could_be_wired:
        why = f'The model in {node} has no speed-up node. Try one, or tick "Speed up every workflow".'
    return [Line(f"Not sped up: {title}, which took {duration(seconds)}", "warning"), Line(why)]


def unused(model: str, another_was_called: bool, successor: str | None) -> Line:
    """Returns the line for a model that was not called. `successor` is a later speed-up node that ran it instead."""
    name = "Model" if model == "UNet" else model
    if successor:
        return Line(f"{name}: {successor} took over, and has the status.", "quiet")
    if another_was_called:
        return Line(f"{name}: another was called in the last run. This one was merged into it or left aside.", "quiet")
    return Line(f"{name}: not used in the last run. {_UNUSED[model]}", "warning")


def failure(error: dict[str, Any], where: str | None) -> Line:
    """Returns the line for a failed run.

    `error` is ComfyUI's error message. `where` is the title of the node that raised, or None if the line is shown on
    that node.
    """
    message = _sentence(str(error["exception_message"]).strip().partition("\n")[0][:300] or error["exception_type"])
    if where is None:
        return Line(f"Failed: {message}", "error")
    packs = [pack for frame in error["traceback"] if (pack := _pack_of(frame))]
    if "OutOfMemory" in error["exception_type"]:
        advice = " Use a smaller size or batch."
    elif not packs or error["exception_type"].endswith(NoEngine.__name__):
        advice = ""
    elif packs[-1].resolve() == _PACK:
        advice = " Run it without the speed-up. If that works, please report this to onediff-comfy."
    else:
        advice = f" It came from the pack {packs[-1].name}. An update of that pack may help."
    return Line(f"The run failed in {where}: {message}{advice}", "error")


def _pack_of(frame: str) -> Path | None:
    """Returns the custom node pack, a folder or a single file, that contains a traceback frame."""
    file = Path(match[1] if (match := _FRAME.match(frame)) else "")
    return next((path for path in [file, *file.parents] if path.parent.name == "custom_nodes"), None)


def _summary(reason: Reason) -> str:
    if isinstance(reason, Untrusted) and not reason.summary:
        return f"Code from {reason.pack or 'another node'} runs part of this model, so that part keeps its usual speed."
    return reason.summary


def _sentence(text: str) -> str:
    return text if text.endswith((".", "!", "?")) else f"{text}."
