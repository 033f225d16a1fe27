"""A real ComfyUI in this process, with our nodes and no server."""

import atexit
import gc
import importlib
import json
import os
import shlex
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from . import standins
from .boot import boot, held_log
from .errors import RunnerError
from .locate import comfyui_version, find_comfyui
from .result import Prompt, Result
from .workflow import WorkflowError, read_workflow, to_prompt


class Headless:
    """There can be one in a process. Make it before importing torch, which fixes the GPU's allocator.

    `flags` are ComfyUI's own, and follow those in `COMFYUI_ARGS`. An `isolated` ComfyUI has empty, temporary `models`
    and `inputs` folders; otherwise it reads those of its installation. It writes to neither.
    """

    def __init__(self, comfyui: str | Path | None = None, flags: Sequence[str] = (), *, isolated: bool = True) -> None:
        self.folder = find_comfyui(comfyui)
        self.version = comfyui_version(self.folder)
        scratch = Path(tempfile.mkdtemp(prefix="onediff-comfy-")).resolve()
        atexit.register(shutil.rmtree, scratch, ignore_errors=True)
        base = ["--base-directory", str(scratch)] if isolated else []
        self.warnings = boot(self.folder, scratch, [*base, *shlex.split(os.environ.get("COMFYUI_ARGS", "")), *flags])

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

    def add_nodes(self, classes: Mapping[str, type], display_names: Mapping[str, str] | None = None) -> None:
        import nodes

        nodes.NODE_CLASS_MAPPINGS.update(classes)
        nodes.NODE_DISPLAY_NAME_MAPPINGS.update(display_names or {})

    def load_pack(self, path: str | Path) -> None:
        """Loads a custom node pack, a folder or a single file, as ComfyUI does from `custom_nodes`."""
        import nodes

        with held_log() as warnings:
            loaded = self._server.loop.run_until_complete(nodes.load_custom_node(str(Path(path).absolute())))
        if not loaded:
            raise RunnerError(f"cannot load the pack {path}: {warnings[-1] if warnings else 'ComfyUI refused it'}")

    def object_info(self) -> dict[str, dict[str, Any]]:
        """Every node's schema, from the server's own `/object_info` handler."""
        route = next(route for route in self._server.routes if getattr(route, "path", None) == "/object_info")
        with held_log():
            return dict(json.loads(self._server.loop.run_until_complete(route.handler(None)).text))

    def prompt(self, workflow: Mapping[str, Any] | str | Path) -> Prompt:
        """A workflow file or document, of any format, in API format."""
        try:
            document = read_workflow(Path(workflow)) if isinstance(workflow, str | Path) else dict(workflow)
            return to_prompt(document, self.object_info())
        except WorkflowError as error:
            raise RunnerError(str(error)) from error

    def run(
        self, workflow: Mapping[str, Any] | str | Path, *, on_node: Callable[[str], None] = lambda node_id: None
    ) -> Result:
        """Validates and executes a workflow. Stand-ins that it names are made first."""
        prompt = self.prompt(workflow)
        standins.provide_named(prompt)
        return self._server.loop.run_until_complete(self._executor.run(prompt, {}, on_node))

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
