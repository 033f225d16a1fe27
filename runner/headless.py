"""A real ComfyUI in this process, with our nodes and no server."""

import atexit
import gc
import importlib
import json
import os
import re
import shlex
import shutil
import tempfile
import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from . import standins
from .boot import boot, held_log, install_command
from .errors import RunnerError, UnknownNode
from .locate import PACK, comfyui_version, find_comfyui
from .result import Prompt, Result, is_sampler
from .workflow import WorkflowError, read_workflow, to_prompt

Workflow = Mapping[str, Any] | str | Path

_IMPORT_FAILURE = re.compile(r"Cannot import (.+) module for custom nodes: (.*)")


def read(workflow: Workflow) -> dict[str, Any]:
    try:
        return read_workflow(Path(workflow)) if isinstance(workflow, str | Path) else dict(workflow)
    except WorkflowError as error:
        raise RunnerError(str(error)) from error


class Headless:
    """There can be one in a process. Make it before importing torch, which fixes the GPU's allocator.

    `flags` are ComfyUI's own, and follow those in `COMFYUI_ARGS`. An `isolated` ComfyUI has empty, temporary `models`
    and `inputs` folders; otherwise it reads those of its installation. Neither kind saves anything there.
    """

    def __init__(self, comfyui: str | Path | None = None, flags: Sequence[str] = (), *, isolated: bool = True) -> None:
        self.folder = find_comfyui(comfyui)
        self.version = comfyui_version(self.folder)
        scratch = Path(tempfile.mkdtemp(prefix="onediff-comfy-")).resolve()
        atexit.register(shutil.rmtree, scratch, ignore_errors=True)
        base = ["--base-directory", str(scratch)] if isolated else []
        self._warnings = boot(self.folder, scratch, [*base, *shlex.split(os.environ.get("COMFYUI_ARGS", "")), *flags])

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
        with held_log() as warnings:
            loaded = self._server.loop.run_until_complete(nodes.load_custom_node(str(found)))
        if not loaded:
            raise RunnerError(f"cannot load the pack {path}: {warnings[-1] if warnings else 'ComfyUI refused it'}")

    def object_info(self) -> dict[str, dict[str, Any]]:
        """Every node's schema, from the server's own `/object_info` handler."""
        route = next(route for route in self._server.routes if getattr(route, "path", None) == "/object_info")
        with held_log():
            return dict(json.loads(self._server.loop.run_until_complete(route.handler(None)).text))

    def import_failures(self) -> str:
        """A sentence on the stock nodes that ComfyUI could not import, or "" if there are none."""
        failures = [match for warning in self._warnings if (match := _IMPORT_FAILURE.match(warning))]
        listed = ", ".join(f"{Path(failure[1]).name} ({failure[2]})" for failure in failures)
        return listed and f"ComfyUI could not import {listed}. Run: {install_command(self.folder)}"

    def prompt(self, workflow: Workflow) -> Prompt:
        """A workflow file or document, of any format, as a new prompt in API format."""
        try:
            return to_prompt(read(workflow), self.object_info())
        except WorkflowError as error:
            if str(error).startswith("Unknown node type"):
                raise UnknownNode(f"{error}\n{self.import_failures()}".strip()) from error
            raise RunnerError(str(error)) from error

    def run(
        self, workflow: Workflow, *, resample: bool = False, on_node: Callable[[str], None] = lambda node_id: None
    ) -> Result:
        """Validates and executes a workflow. Stand-ins that it names are made first.

        With `resample`, the samplers run even if the cache has their results; the nodes before them do not.
        """
        prompt = self.prompt(workflow)
        standins.provide_named(prompt)
        if resample:
            for node in filter(is_sampler, prompt.values()):
                node["inputs"]["resample"] = uuid.uuid4().hex  # An undeclared input reaches only the cache's key.
        return cast(Result, self._server.loop.run_until_complete(self._executor.run(prompt, on_node)))

    def stand_in(self, name: str) -> Path:
        """Makes a stand-in such as `tiny_sd15.safetensors` available to the loaders, and returns its file."""
        return standins.provide(name)

    def free_memory(self) -> None:
        """What the server's `/free` does: unloads the models and empties the executor's cache."""
        import comfy.model_management

        comfy.model_management.unload_all_models()
        self._executor.reset()
        gc.collect()
        comfy.model_management.soft_empty_cache()
