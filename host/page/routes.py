"""The server's side of the page extension: the prompt handler behind "Speed up every workflow", and the routes."""

import graphlib
import uuid
from collections.abc import Awaitable, Callable, Collection
from contextvars import ContextVar
from typing import Any

from aiohttp import web

from ..status import tracking
from . import measurement
from .board import Board
from .prompts import Outputs, Prompt, has_nodes, hiding_added, with_speedups

SETTING = "OneDiff.SpeedUpEveryWorkflow"
QUEUED = "onediff_comfy.queued"

_request: ContextVar[web.Request] = ContextVar("request")


def install(ours: Collection[str]) -> None:
    """`ours` are the pack's node types."""
    if server := tracking.prompt_server():
        Routes(server, ours).install()


class Routes:
    def __init__(self, server: Any, ours: Collection[str]) -> None:
        self._server, self._ours, self._board = server, ours, Board(server.prompt_queue, ours)

    def install(self) -> None:
        self._server.routes.get("/onediff_comfy/status")(self._status)
        for name, action in {"claim": self._claim, "rename": self._rename, "plan": self._plan}.items():
            self._server.routes.post(f"/onediff_comfy/{name}")(_posted(action))
        self._server.app.middlewares.append(_remember_request)
        self._server.app.on_startup.append(self._add_handler)

    async def _add_handler(self, app: web.Application) -> None:
        """It comes after the handlers of all other packs, so they see the prompt as the user made it."""
        self._server.add_on_prompt_handler(self._on_prompt)

    def _on_prompt(self, body: dict[str, Any]) -> dict[str, Any]:
        """It acts on the prompts that come from a page, which are those that bring their workflow."""
        extra = body.get("extra_data") or {}
        pnginfo = extra.get("extra_pnginfo") or {}
        if not ((workflow := pnginfo.get("workflow")) and body.get("client_id") and "prompt" in body):
            return body
        body = {**body, "prompt_id": body.get("prompt_id") or str(uuid.uuid4())}
        # The page answers with a claim, which names the tab that the prompt belongs to.
        self._server.send_sync(QUEUED, {"prompt_id": body["prompt_id"], "graph": workflow.get("id")}, body["client_id"])
        if self._is_switched_on() and not has_nodes(body["prompt"], workflow, self._ours):
            body["prompt"] = with_speedups(body["prompt"], _outputs(body["prompt"]))
            body["extra_data"] = hiding_added(body["prompt"], extra)
        return body

    def _is_switched_on(self) -> bool:
        users = self._server.user_manager
        try:
            users.get_request_user_id(request := _request.get())
        except LookupError:  # The prompt came from no request, or from no user of a server that has several.
            return False
        return users.settings.get_settings(request).get(SETTING) is True

    async def _status(self, request: web.Request) -> web.Response:
        view = self._board.view(request.query.get("workflow", ""))
        return web.json_response(view, headers={"Cache-Control": "no-store"})

    def _claim(self, body: dict[str, Any]) -> None:
        if "measurement" in body:
            self._board.claim_measurement(str(body["workflow"]), list(map(str, body["measurement"])))
        else:
            self._board.claim(str(body["workflow"]), str(body["prompt_id"]))

    def _rename(self, body: dict[str, Any]) -> None:
        self._board.rename(str(body["workflow"]), str(body["was"]))

    def _plan(self, body: dict[str, Any]) -> list[dict[str, Any]]:
        import nodes

        prompt = body["prompt"]
        if not has_nodes(prompt, {}, self._ours):
            prompt = with_speedups(prompt, _outputs(prompt))
        classes = {node["class_type"]: nodes.NODE_CLASS_MAPPINGS[node["class_type"]] for node in prompt.values()}
        ends = {name for name, node in classes.items() if getattr(node, "OUTPUT_NODE", False)}
        return measurement.plan(prompt, _outputs(prompt), classes.keys() & self._ours, ends)


def _outputs(prompt: Prompt) -> Outputs:
    import nodes

    used = {node.get("class_type") for node in prompt.values()}
    return {name: nodes.NODE_CLASS_MAPPINGS[name].RETURN_TYPES for name in used & nodes.NODE_CLASS_MAPPINGS.keys()}


def _posted(action: Callable[[dict[str, Any]], Any]) -> Callable[[web.Request], Awaitable[web.Response]]:
    async def handle(request: web.Request) -> web.Response:
        try:
            return web.json_response(action(await request.json()))
        except measurement.NothingToMeasure as error:
            message = str(error)
        except graphlib.CycleError:
            message = "The workflow's links form a circle."
        except KeyError as error:
            message = f"The workflow or the request lacks {error}. A node may be missing."
        except (AttributeError, TypeError, ValueError) as error:
            message = f"The request is malformed: {error}"
        return web.json_response({"error": {"message": message}}, status=400)

    return handle


@web.middleware
async def _remember_request(request: web.Request, handler: Any) -> Any:
    """ComfyUI does not tell a prompt handler whose prompt it is, and each user has their own settings."""
    token = _request.set(request)
    try:
        return await handler(request)
    finally:
        _request.reset(token)
