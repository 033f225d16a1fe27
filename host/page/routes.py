"""Registers the switch's prompt handler and the page's routes on ComfyUI's server."""

import asyncio
import logging
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from typing import Any

from aiohttp import web

from ..status import tracking
from ..status.wording import Line
from ..switch import setting
from ..switch.rewrite import left_to_nodes, with_marker, without_marker
from . import plan
from .board import Board, WorkflowKey
from .measuring import Measurement
from .prompts import outputs_of

log = logging.getLogger("onediff_comfy")

QUEUED = "onediff_comfy.queued"
_POLL_SECONDS = 0.25
"""The interval for polling the history, because ComfyUI does not notify packs when a prompt ends."""


def install(ours: Collection[str]) -> None:
    """Registers the routes if there is a server. `ours` holds the pack's node types."""
    if server := tracking.prompt_server():
        Routes(server, ours).install()


class Routes:
    def __init__(self, server: Any, ours: Collection[str]) -> None:
        self._server, self._ours, self._board = server, ours, Board(server.prompt_queue, ours)

    def install(self) -> None:
        self._server.routes.get("/onediff_comfy/status")(self._status)
        for name, action in {"claim": self._claim, "rename": self._rename, "plan": self._plan}.items():
            self._server.routes.post(f"/onediff_comfy/{name}")(_json_handler(action))
        self._server.app.middlewares.append(self._around_request)
        self._server.app.cleanup_ctx.append(self._while_serving)

    async def _while_serving(self, app: web.Application) -> AsyncIterator[None]:
        """Starts polling, and adds our prompt handler last, so that other packs' handlers see the unmarked prompt."""
        self._server.add_on_prompt_handler(self._on_prompt)
        ticking = asyncio.create_task(self._tick())
        yield
        ticking.cancel()

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            self._poll()

    def _poll(self) -> None:
        try:
            if self._board.poll():
                self._server.send_sync(tracking.CHANGED, {})
        except Exception:  # A failure here must not break ComfyUI's own routes.
            log.exception("onediff-comfy could not read a run. Please report this")

    @web.middleware
    async def _around_request(self, request: web.Request, handler: Any) -> Any:
        path = request.path.removeprefix("/api")
        if request.method == "POST" and path == "/history":  # This request may clear the history.
            self._poll()
        token = setting.request.set(request)
        try:
            return await handler(request)
        finally:
            setting.request.reset(token)
            if request.method == "POST" and path in ("/settings", f"/settings/{setting.SETTING}"):
                self._server.send_sync(tracking.CHANGED, {})

    def _on_prompt(self, body: dict[str, Any]) -> dict[str, Any]:
        if "prompt" not in body:
            return body
        body, extra = dict(body), body.get("extra_data") or {}
        workflow = (extra.get("extra_pnginfo") or {}).get("workflow")
        if not isinstance(workflow, dict):
            workflow = {}
        elif body.get("client_id"):  # The page replies with a claim that names the prompt's tab.
            body["prompt_id"] = body.get("prompt_id") or str(uuid.uuid4())
            queued = {"prompt_id": body["prompt_id"], "graph": workflow.get("id")}
            self._server.send_sync(QUEUED, queued, body["client_id"])
        # A prompt that is requeued from the history has the marker.
        prompt = body["prompt"] = without_marker(body["prompt"])
        if setting.is_on(self._server.user_manager, extra):
            body["prompt"] = with_marker(prompt, left_to_nodes(prompt, workflow, self._ours))
        return body

    def _name(self, workflow: Any) -> WorkflowKey:
        return setting.user(self._server.user_manager), str(workflow)

    async def _status(self, request: web.Request) -> web.Response:
        view = self._board.view(self._name(request.query.get("workflow", "")))
        view["switch"] = {"on": setting.is_on(self._server.user_manager, {}), "forced": setting.is_forced()}
        return web.json_response(view, headers={"Cache-Control": "no-store"})

    async def _claim(self, body: dict[str, Any]) -> None:
        self._board.claim(self._name(body["workflow"]), str(body["prompt_id"]))

    async def _rename(self, body: dict[str, Any]) -> None:
        self._board.rename(self._name(body["workflow"]), self._name(body["was"]))

    async def _plan(self, body: dict[str, Any]) -> list[dict[str, Any]]:
        import nodes

        prompt, name, off = body["prompt"], self._name(body["name"]), None
        await plan.validate(prompt)
        is_on, wired = setting.is_on(self._server.user_manager, {}), left_to_nodes(prompt, {}, self._ours)
        left = left_to_nodes(prompt, body["workflow"], self._ours)
        if not wired:  # With none of our nodes wired in, measure what the switch would do.
            off = "its OneDiff nodes are bypassed or muted" if left else None if is_on else "the switch is off"
            prompt = with_marker(prompt)
        elif is_on:
            prompt = with_marker(prompt, left)
        outputs = outputs_of({node["class_type"] for node in prompt.values()})
        output_nodes = {kind for kind in outputs if getattr(nodes.NODE_CLASS_MAPPINGS[kind], "OUTPUT_NODE", False)}
        requests, notes = plan.plan(prompt, outputs, outputs.keys() & self._ours, output_nodes)
        if off:
            notes.insert(0, Line(f"As it stands, this workflow does not run at this speed, because {off}.", "warning"))
        self._board.measure(name, Measurement([request["prompt_id"] for request in requests], notes))
        return requests


def _json_handler(
    action: Callable[[dict[str, Any]], Awaitable[Any]],
) -> Callable[[web.Request], Awaitable[web.Response]]:
    async def handle(request: web.Request) -> web.Response:
        try:
            return web.json_response(await action(await request.json()))
        except plan.CannotMeasure as error:
            message = str(error)
        except KeyError as error:
            message = f"The workflow or the request lacks {error}. A node may be missing."
        except (AttributeError, IndexError, TypeError, ValueError, RecursionError) as error:
            message = f"The request is malformed: {error}"
        return web.json_response({"error": {"message": message}}, status=400)

    return handle
