"""Puts a report, or the failure of a run, into the words that the page shows."""

import re
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ...deploy.backends import NoEngine
from ...deploy.report import SLOWER_ON_CPU, Report
from ...graph.fallback import Reason, Untrusted

_PACK = Path(__file__).resolve().parents[2]
_FRAME = re.compile(r'\s*File "(.+?)", line \d+')
_UNUSED = {
    "UNet": "No sampler called it. A later node may have put another in its place.",
    "ControlNet": "Its strength may be 0, or a later node may have put another in its place.",
    "Upscaler": "Nothing was upscaled with it.",
    "VAE": "Nothing was encoded or decoded with it.",
}


class Line(NamedTuple):
    text: str
    tone: Literal["good", "warning", "error", "plain", "quiet"] = "plain"


def headline(report: Report, subject: str) -> Line:
    if not report.replays:
        return Line(f"{subject}: " + ", ".join(["not sped up", *report.times()]), "warning")
    is_whole = not (report.reasons or report.is_slower_than_stock or report.graphs_are_off)
    return Line(f"{subject}: " + ", ".join([report.share(), *report.times()]), "good" if is_whole else "warning")


def problems(report: Report) -> list[Line]:
    lines = [_fallback(reason, partly=report.replays > 0) for reason in report.reasons]
    if report.is_slower_than_stock:
        lines.append(Line(f"{SLOWER_ON_CPU}. It is for testing only.", "warning"))
    return lines


def remarks(report: Report) -> list[Line]:
    patches, packs = ", ".join(sorted(report.opaque)), ", ".join(sorted(report.opaque_packs))
    python = [f"Run as Python, at some cost in speed: {patches}" + (packs and f" (from {packs})")] if patches else []
    return [Line(_sentence(text)) for text in [*python, *sorted(report.notes)]]


def details(report: Report, subject: str) -> list[str]:
    if report.engine == "stock":
        return []
    counts = f"{report.in_graphs} of {report.blocks} blocks ran {report.manner}, and {report.recordings} were built"
    lines = [f"{subject}, on the {report.engine} engine: {counts}."]
    if report.joined:
        lines.append(f"{report.joined} of its {report.calls} calls ran as a full graph.")
    if report.converted:
        lines.append(f"Patches inside the graphs: {', '.join(sorted(report.converted))}.")
    lines += [f"Because {r.cause}: {', '.join(sorted(blocks))}." for r, blocks in report.reasons.items() if blocks]
    return lines


def unused(model: str, another_was: bool) -> Line:
    name = "Model" if model == "UNet" else model
    if another_was:
        return Line(f"{name}: another was called in the last run. This one was merged into it or left aside.", "quiet")
    return Line(f"{name}: not used in the last run. {_UNUSED[model]}", "warning")


def failure(error: dict[str, Any], where: str | None) -> Line:
    """`error` is ComfyUI's message, and `where` the title of the node that raised it, or None for the reader's own."""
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
        advice = f" It came from the pack {packs[-1].name}: update that pack, or bypass its nodes."
    return Line(f"The run failed in {where}: {message}{advice}", "error")


def _pack_of(frame: str) -> Path | None:
    """The custom node pack, a folder or a single file, that a frame of a traceback is in."""
    file = Path(match[1] if (match := _FRAME.match(frame)) else "")
    return next((path for path in [file, *file.parents] if path.parent.name == "custom_nodes"), None)


def _fallback(reason: Reason, *, partly: bool) -> Line:
    remedy = reason.remedy or (
        "for full speed, bypass the node that does this" if isinstance(reason, Untrusted) else ""
    )
    text = f"{'Not at full speed' if partly else 'Stock speed'} because {_sentence(reason.cause)}"
    return Line(f"{text} {_sentence(remedy[0].upper() + remedy[1:])}" if remedy else text, "warning")


def _sentence(text: str) -> str:
    return text if text.endswith((".", "!", "?")) else f"{text}."
