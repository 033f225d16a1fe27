"""A real ComfyUI in this process, with our nodes and no server."""

import atexit
import gc
import importlib
import json
import logging
import re
import shutil
import tempfile
import traceback
import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from . import standins
from .boot import boot, captured_warnings, environment_flags, install_command
from .errors import RunnerError, UnknownNode
from .locate import PACK, comfyui_version, find_comfyui
from .result import Prompt, Result, is_sampler
from .workflow import WorkflowError, read_workflow, to_prompt
from .workflow.edit import values_of, with_values

log = logging.getLogger("onediff_comfy.runner")

Workflow = Mapping[str, Any] | str | Path

_IMPORT_FAILURE = re.compile(r"Cannot import (.+) module for custom nodes: (.*)")


def read(workflow: Workflow, *, prefer_ui: bool = False) -> dict[str, Any]:
    try:
        return (
            read_workflow(Path(workflow), prefer_ui=prefer_ui) if isinstance(workflow, str | Path) else dict(workflow)
        )
    except WorkflowError as error:
        raise RunnerError(str(error)) from error


class Headless:
    """A ComfyUI instance without a server.

    A process can have only one. Create it before importing torch, because that import fixes the CUDA allocator.

    `flags` are ComfyUI's own, and follow those in `COMFYUI_ARGS`. An `isolated` instance has empty, temporary `models`
    and `inputs` folders; otherwise it reads those of its installation. Neither kind saves anything there.
    """

    def __init__(self, comfyui: str | Path | None = None, flags: Sequence[str] = (), *, isolated: bool = True) -> None:
        self.folder = find_comfyui(comfyui)
        self.version = comfyui_version(self.folder)
        scratch = Path(tempfile.mkdtemp(prefix="onediff-comfy-")).resolve()
        atexit.register(shutil.rmtree, scratch, ignore_errors=True)
        base = ["--base-directory", str(scratch)] if isolated else []
        (scratch / "custom_nodes").mkdir()  # Packs list this folder to find other packs, and assume it exists.
        self._warnings = boot(self.folder, scratch, [*base, *environment_flags(), *flags])

        import folder_paths
        import server

        from .executor import Executor

        self.models = Path(folder_paths.models_dir)
        self.inputs = Path(folder_paths.get_input_directory())
        self.outputs = Path(folder_paths.get_output_directory())
        self.temp = Path(folder_paths.get_temp_directory())
        self.temp.mkdir(exist_ok=True)
        if isolated:
            for kind in folder_paths.folder_names_and_paths:
                (self.models / kind).mkdir(parents=True, exist_ok=True)
            standins.draw_picture(self.inputs / standins.PICTURE)
        self._server = server.PromptServer.instance
        self._executor = Executor(self._server)
        self._sampling_types: set[str] = set()
        pack = importlib.import_module("..", __package__)
        self.add_nodes(pack.NODE_CLASS_MAPPINGS, pack.NODE_DISPLAY_NAME_MAPPINGS)
        self.our_nodes = frozenset(pack.NODE_CLASS_MAPPINGS)

    def add_nodes(self, classes: Mapping[str, type], display_names: Mapping[str, str] | None = None) -> None:
        import nodes

        nodes.NODE_CLASS_MAPPINGS.update(classes)
        nodes.NODE_DISPLAY_NAME_MAPPINGS.update(display_names or {})

    def load_pack(self, path: str | Path) -> None:
        """Loads a custom node pack, a folder or a single file, by its path or by its name in `custom_nodes`."""
        import folder_paths
        import nodes

        places = [Path(path), *(Path(folder, path) for folder in folder_paths.get_folder_paths("custom_nodes"))]
        found = next((place.absolute() for place in places if place.exists()), None)
        if found is None:
            raise RunnerError(f"there is no pack {path}, as a path or in custom_nodes")
        if found.resolve() == PACK.resolve():
            return
        with captured_warnings() as warnings:
            loaded = self._server.loop.run_until_complete(nodes.load_custom_node(str(found)))
        if not loaded:
            raise RunnerError(f"cannot load the pack {path}: {warnings[-1] if warnings else 'ComfyUI refused it'}")

    def object_info(self) -> dict[str, dict[str, Any]]:
        """Returns every node's schema, from the server's own `/object_info` handler."""
        route = next(route for route in self._server.routes if getattr(route, "path", None) == "/object_info")
        with captured_warnings():
            return dict(json.loads(self._server.loop.run_until_complete(route.handler(None)).text))

    def import_failures(self) -> str:
        """Returns a sentence about the stock nodes that ComfyUI could not import, or "" if there are none."""
        failures = [match for warning in self._warnings if (match := _IMPORT_FAILURE.match(warning))]
        listed = ", ".join(f"{Path(failure[1]).name} ({failure[2]})" for failure in failures)
        return listed and f"ComfyUI could not import {listed}. Run: {install_command(self.folder)}"

    def prompt(self, workflow: Workflow) -> Prompt:
        """Converts a workflow file or document, in any format, to a new prompt in API format."""
        try:
            return to_prompt(read(workflow), self.object_info())
        except WorkflowError as error:
            if str(error).startswith("Unknown node type"):
                raise UnknownNode(f"{error}\n{self.import_failures()}".strip()) from error
            raise RunnerError(str(error)) from error

    def run(
        self,
        workflow: Workflow,
        *,
        resample: bool = False,
        on_node: Callable[[str], None] = lambda node_id: None,
        origin: Workflow | None = None,
    ) -> Result:
        """Validates and executes a workflow, after creating any stand-ins that it names.

        With `resample`, the samplers run even if their results are cached; the nodes before them do not. `origin` is
        the workflow that an edited prompt was read from. Saved images then embed its UI format.
        """
        prompt = self.prompt(workflow)
        standins.provide_named(prompt)
        ui_format = self._ui_format(workflow if origin is None else origin, None if origin is None else prompt)
        for node in prompt.values() if resample else ():
            if is_sampler(node) or node["class_type"] in self._sampling_types:
                node["inputs"]["resample"] = uuid.uuid4().hex  # An undeclared input changes only the cache key.
        try:
            result: Result = self._server.loop.run_until_complete(self._executor.run(prompt, on_node, ui_format))
        except RunnerError as error:
            # The frames hold models in a cycle, and ComfyUI loses track of a model that is collected with its parent.
            for raised in filter(None, (error, error.__cause__)):
                traceback.clear_frames(raised.__traceback__)
            raise
        self._sampling_types.update(prompt[node_id]["class_type"] for node_id in result.sampled)
        return result

    def _ui_format(self, origin: Workflow, edited: Prompt | None) -> dict[str, Any] | None:
        """Returns the UI-format workflow to embed in saved images, if `origin` has one.

        The page prefers it to a prompt.
        """
        try:
            document = read(origin, prefer_ui=True)
        except RunnerError:  # An image's prompt may be intact while its workflow is damaged.
            return None
        if "nodes" not in document or edited is None:
            return document if "nodes" in document else None
        info, now = self.object_info(), values_of(edited)
        saved = values_of(to_prompt(read(origin), info))
        changed = with_values(
            document, {key: now[key] for key in saved if now.get(key, saved[key]) != saved[key]}, info
        )
        if changed is None:
            log.warning("The pictures carry the prompt but not the workflow, which cannot hold the changed values")
        return changed

    def stand_in(self, name: str) -> Path:
        """Makes a stand-in such as `tiny_sd15.safetensors` available to the loaders, and returns its file."""
        return standins.provide(name)

    def free_memory(self) -> None:
        """Unloads the models and clears the executor's cache, as the server's `/free` does."""
        import comfy.model_management

        comfy.model_management.unload_all_models()
        self._executor.reset()
        gc.collect()
        comfy.model_management.soft_empty_cache()
