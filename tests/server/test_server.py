"""Tests the pack through the HTTP API, on a server with no page whose environment turns the switch on."""

import json
import time
import uuid
from pathlib import Path

import pytest
import requests
from PIL import Image

from onediff_comfy.deploy.report import Report
from support.server import serving

pytestmark = pytest.mark.oneflow  # The server runs on the CPU, where only OneFlow makes graphs.


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    packs = {"other_pack.py": Path(__file__).with_name("other_pack.py")}
    with serving(tmp_path_factory.mktemp("server"), packs, {}, {"ONEDIFF_COMFY_SPEED_UP": "1"}) as running:
        yield Script(running)
        assert "onediff-comfy could not" not in running.log.read_text()


class Script:
    def __init__(self, server):
        self.url, self.outputs, self.session = server.url, server.outputs, requests.Session()
        self.session.trust_env = False

    def get(self, route, **query):
        return self.session.get(self.url + route, params=query).json()

    def post(self, route, **body):
        return self.session.post(self.url + route, json=body)

    def run(self, prompt, workflow=None, **extra_data):
        prompt_id = self.post("/prompt", prompt=prompt, extra_data=extra_data).json()["prompt_id"]
        if workflow:
            self.post("/onediff_comfy/claim", workflow=workflow, prompt_id=prompt_id)
        return until(lambda: self.get(f"/history/{prompt_id}"))[prompt_id]

    def status(self, workflow):
        return self.get("/onediff_comfy/status", workflow=workflow)

    def plan(self, prompt, name="planned"):
        return self.post("/onediff_comfy/plan", prompt=prompt, workflow={}, name=name)


def until(found):
    deadline = time.monotonic() + 600
    while not (value := found()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return value


def node(class_type, **inputs):
    return {"class_type": class_type, "inputs": inputs}


def workflow(seed=None, tag=""):
    """Returns a small prompt whose node ids all start with `tag`."""
    load, text, empty, sample = (tag + name for name in ("load", "text", "empty", "sample"))
    settings = {"steps": 1, "cfg": 1.0, "sampler_name": "euler", "scheduler": "simple", "denoise": 1.0}
    wires = {"model": [load, 0], "positive": [text, 0], "negative": [text, 0], "latent_image": [empty, 0]}
    return {
        load: node("CheckpointLoaderSimple", ckpt_name="tiny_sdxl.safetensors"),
        text: node("CLIPTextEncode", text="a house", clip=[load, 1]),
        empty: node("EmptyLatentImage", width=32, height=32, batch_size=1),
        sample: node("KSampler", seed=seed or uuid.uuid4().int % 2**40, **settings, **wires),
        tag + "decode": node("VAEDecode", samples=[sample, 0], vae=[load, 2]),
        tag + "save": node("SaveImage", images=[tag + "decode", 0], filename_prefix="picture"),
    }


def summary(history):
    return [
        (each["node"], each["model"], each["replays"] > 0, each["cached"]) for each in history["onediff"]["reports"]
    ]


def test_a_script_gets_the_speed_up_its_reports_and_the_stock_picture(server):
    prompt = workflow()
    ours, stock = server.run(prompt, "script"), server.run(prompt, onediff_speed_up=False)
    assert summary(ours) == [("sample", "UNet", True, False), ("decode", "VAE", True, False)]
    assert ours["onediff"]["reports"][0].keys() == {*Report("", "").as_dict(), "node", "cached"}
    assert summary(stock) == [] and stock["prompt"][2] == prompt
    ours, stock = (
        Image.open(server.outputs / run["outputs"]["save"]["images"][0]["filename"]) for run in (ours, stock)
    )
    assert max(abs(a - b) for a, b in zip(ours.tobytes(), stock.tobytes(), strict=True)) <= 1
    assert json.loads(ours.info["prompt"]) == prompt
    status = server.status("script")
    assert status["switch"] == {"on": True, "forced": True}
    assert [each["heading"] for each in status["run"]["nodes"]] == ["tiny_sdxl.safetensors"]


def test_a_prompt_with_new_ids_or_from_the_history_keeps_its_cache_and_its_reports(server):
    first = server.run(workflow(seed=7))
    assert summary(server.run(first["prompt"][2])) == [("sample", "UNet", True, True), ("decode", "VAE", True, True)]
    again = server.run(workflow(seed=7, tag="2"))
    assert summary(again) == [("2sample", "UNet", True, True), ("2decode", "VAE", True, True)]


def test_a_sampler_that_loads_its_own_model_is_sped_up(server):
    alone = {
        "empty": workflow()["empty"],
        "sample": node("AllInOne", latent=["empty", 0]) | {"_meta": {"title": "Does it all"}},
        "show": node("PreviewAny", source=["sample", 0]),
    }
    assert summary(server.run(alone, "alone")) == [("sample", "UNet", True, False)]
    (shown,) = server.status("alone")["run"]["nodes"]
    assert shown["heading"] == "Does it all" and "UNet in Does it all" in shown["lines"][0]["text"]


def test_the_history_has_the_runs_seconds_by_stage(server):
    prompt = workflow()
    prompt["text"]["inputs"]["text"] = prompt["load"]["inputs"]["again"] = uuid.uuid4().hex
    history = server.run(prompt)
    stages = history["onediff"]["stages"]
    assert [(stage["stage"], list(stage["nodes"])) for stage in stages[:4]] == [
        ("loading", ["load"]),
        ("text_encoding", ["text"]),
        ("sampling", ["sample"]),
        ("decoding", ["decode"]),
    ]
    assert stages[-1]["stage"] == "rest" and {stage["verdict"] for stage in stages} == {"not sped up"}
    built = {report["node"]: report["build_seconds"] for report in history["onediff"]["reports"]}
    assert [stage["build_seconds"] for stage in stages[2:4]] == [built["sample"], built["decode"]]
    assert all(stage["seconds"] == sum(stage["nodes"].values()) > stage["build_seconds"] for stage in stages[:4])


@pytest.mark.parametrize("how", ["interrupt", "delete"])
def test_cancelling_one_run_of_a_measurement_stops_the_others(server, how):
    prompt = workflow() | {"wait": node("UntilCancelled", latent=["sample", 0])}
    prompt["decode"]["inputs"]["samples"] = ["wait", 0]
    bodies = server.plan(prompt, how).json()
    assert all(server.post("/prompt", **body).ok for body in bodies)
    assert server.status(how)["measuring"] == 4
    if how == "delete":
        server.post("/queue", delete=[bodies[2]["prompt_id"]])
    else:
        until(
            lambda: server.post("/interrupt", prompt_id=bodies[0]["prompt_id"]) and server.status(how)["measuring"] < 4
        )
    until(lambda: not server.get("/prompt")["exec_info"]["queue_remaining"])
    assert [line["text"] for line in server.status(how)["measured"]] == ["The measurement was cancelled."]
    assert not server.get(f"/history/{bodies[3]['prompt_id']}")


@pytest.mark.parametrize(
    ("key", "name", "value", "cause"),
    [
        ("load", "ckpt_name", "gone.safetensors", "CheckpointLoaderSimple #load: Value not in list: ckpt_name: 'gone"),
        ("decode", "vae", ["gone", 0], "VAEDecode #decode: its input vae is linked to a node that is missing"),
        ("sample", "latent_image", ["sample", 0], "circle through node #sample"),
    ],
)
def test_a_measurement_of_a_broken_workflow_names_the_node_and_the_cause(server, key, name, value, cause):
    prompt = workflow()
    prompt[key]["inputs"][name] = value
    answer = server.plan(prompt)
    assert answer.status_code == 400 and cause in answer.json()["error"]["message"]


BODIES = [
    "",
    "[]",
    "[" * 100_000,
    '{"workflow": "w", "measurement": ["one"]}',
    '{"workflow": {}, "name": "w", "prompt": []}',
    '{"workflow": {}, "name": "w", "prompt": {"1": null}}',
    '{"workflow": {}, "name": "w", "prompt": {"1": {"class_type": "Unknown", "inputs": {}}}}',
    '{"workflow": {}, "name": "w", "prompt": {"1": {"class_type": [], "inputs": {"a": ["1", 0]}}}}',
]


@pytest.mark.parametrize("route", ["claim", "rename", "plan"])
def test_malformed_request_gets_400_and_changes_nothing(server, route):
    for body in BODIES:
        answer = server.session.post(f"{server.url}/onediff_comfy/{route}", data=body)
        assert answer.status_code == 400 and answer.json()["error"]["message"], body[:80]
    assert server.status("w")["measuring"] == 0
