"""Tests conversion to a prompt on a few small node types. tests/browser compares it with the real page's."""

import copy
import os
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onediff_comfy.runner.locate import PACK
from onediff_comfy.runner.workflow import WorkflowError, to_prompt

MUTED, BYPASSED = 2, 4
FILE = os.path.join("xl", "base.safetensors")
LORA = {"on": True, "lora": "style.safetensors"}
SIZES = [{"key": "auto", "inputs": {}}, {"key": "fixed", "inputs": {"required": {"width": ["INT", {"default": 8}]}}}]
INFO = {
    "Load": {"input": {"required": {"name": [[FILE, "a/b.c"]]}}, "output": ["MODEL", "CLIP"], "display_name": "Loader"},
    "Patch": {
        "input": {"required": {"clip": ["CLIP"], "model": ["MODEL"], "scale": ["FLOAT", {"default": 0.5}]}},
        "output": ["MODEL", "CLIP"],
    },
    "Sample": {
        "input": {
            "required": {"model": ["MODEL"], "seed": ["INT"], "steps": ["INT", {"default": 20}]},
            "optional": {"text": ["STRING", {"dynamicPrompts": True}], "filename_prefix": ["STRING"]},
        },
        "output_node": True,
        "output": [],
    },
    "Repeat": {"input": {"required": {"count": ["INT", {"forceInput": True}], "gap": ["INT"]}}, "output": []},
    "Paint": {"input": {"required": {"mask": ["STRING", {"widgetType": "PAINTER"}], "width": ["INT"]}}, "output": []},
    "Scene": {"input": {"required": {"view": ["LOAD_3D"], "width": ["INT"]}}, "output": ["MODEL"]},
    "Stack": {"input": {"optional": {"model": ["MODEL"]}}, "output": ["MODEL"]},
    "Open": {
        "input": {"required": {"file": [["a.png"], {"image_upload": True}]}, "optional": {"turn": ["INT"]}},
        "output": ["MODEL"],
    },
    "Resize": {
        "input": {
            "required": {
                "count": ["INT", {"forceInput": True}],
                "size": ["COMFY_DYNAMICCOMBO_V3", {"options": SIZES}],
                "crop": ["COMBO", {"options": ["no", "yes"]}],
            }
        },
        "output": [],
    },
}
SOCKETS = {
    "Patch": {"clip": "CLIP", "model": "MODEL", "scale": "FLOAT"},
    "Sample": {"model": "MODEL", "steps": "INT"},
    "Stack": {"model": "MODEL"},
    "Anything Everywhere": {"anything": "*"},
    "Reroute": {"": "*"},
    "sub": {"model": "MODEL", "amount": "FLOAT"},
}
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)


def node(node_id, kind, values=(), mode=0):
    return {
        "id": node_id,
        "type": kind,
        "mode": mode,
        "inputs": [{"name": name, "type": type_, "link": None} for name, type_ in SOCKETS.get(kind, {}).items()],
        "outputs": [{"type": type_} for type_ in INFO.get(kind, {"output": ["*"]})["output"]],
        "widgets_values": list(values),
    }


def graph(nodes, *wires, **more):
    """Returns a UI-format document. Each wire is (origin, output, target, input)."""
    links = [[number, *wire, "*"] for number, wire in enumerate(wires)]
    for number, _, _, target, slot, _ in links:
        for item in nodes:
            if item["id"] == target:
                item["inputs"][slot]["link"] = number
    return {"nodes": nodes, "links": links, **more}


def subgraph(nodes, *wires, name="sub"):
    made = graph(nodes, *wires, id=name, inputs=[{"name": "model"}, {"name": "amount"}])
    keys = ("id", "origin_id", "origin_slot", "target_id", "target_slot", "type")
    return made | {"links": [dict(zip(keys, link, strict=True)) for link in made["links"]]}


def through(middle, slot=0, **more):
    """Returns the workflow Load -> middle -> Sample."""
    return graph([node(1, "Load"), middle, node(3, "Sample")], (1, 0, 2, slot), (2, 0, 3, 0), **more)


def with_subgraph(values=(), mode=0):
    inside = subgraph([node(1, "Patch", [0.25])], (-10, 0, 1, 1), (-10, 1, 1, 2), (1, 0, -20, 0))
    return through(node(2, "sub", values, mode), definitions={"subgraphs": [inside]})


def inputs(document):
    return {node_id: item["inputs"] for node_id, item in to_prompt(document, INFO).items()}


def test_the_reader_imports_neither_torch_nor_comfyui():
    code = (
        "import runpy, sys; runpy.run_path(sys.argv[1])['import_clone'](); import onediff_comfy.runner.workflow;"
        "print({'torch', 'comfy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, PACK / "__main__.py"], text=True).strip() == "set()"


def test_values_links_titles_and_defaults():
    nodes = [node(1, "Load", [FILE]), node(2, "Sample", [7, "fixed", 4]) | {"title": "猫"}, node(3, "Note", ["hi"])]
    assert to_prompt(graph(nodes, (1, 0, 2, 0)), INFO) == {
        "1": {"class_type": "Load", "inputs": {"name": FILE}, "_meta": {"title": "Loader"}},
        "2": {
            "class_type": "Sample",
            "inputs": {"model": ["1", 0], "seed": 7, "steps": 4, "text": "", "filename_prefix": ""},
            "_meta": {"title": "猫"},
        },
    }


@pytest.mark.parametrize(
    ("saved", "expected"),
    [
        (["fixed", 3], {"size": "fixed", "size.width": 3, "crop": "no"}),
        (["auto", "yes"], {"size": "auto", "crop": "yes"}),
        (["fixed", 3, "yes"], {"size": "fixed", "size.width": 3, "crop": "yes"}),
        ({"crop": "yes"}, {"size": "auto", "crop": "yes"}),
        (["auto", [1, 2]], {"size": "auto", "crop": {"__value__": [1, 2]}}),
    ],
)
def test_unusual_widgets(saved, expected):
    assert inputs(graph([node(1, "Resize") | {"widgets_values": saved}]))["1"] == expected


@pytest.mark.parametrize("saved", [[5], [0, 5]], ids=["new", "old"])
def test_socket_of_a_widget_type(saved):
    assert inputs(graph([node(1, "Repeat", saved)]))["1"] == {"gap": 5}


def test_widget_of_a_kind_that_only_the_page_knows():
    assert inputs(graph([node(1, "Paint", ["mask.png", 64])]))["1"] == {"mask": "mask.png", "width": 64}


def test_only_the_text_that_the_page_expands_is_expanded():
    found = inputs(
        graph([node(1, "Load"), node(2, "Sample", [1, "fixed", 1, "{a|b} %Loader.name%", "{a|b} %Sample.seed%"])])
    )
    assert (found["2"]["text"], found["2"]["filename_prefix"]) == ("a %Loader.name%", "{a|b} 1")


@pytest.mark.parametrize("kind", ["Patch", "NotInstalled"])
def test_bypass_takes_the_input_of_the_same_type(kind):
    found = inputs(through(node(2, "Patch", mode=BYPASSED) | {"type": kind}, slot=1))
    assert set(found) == {"1", "3"}
    assert found["3"]["model"] == ["1", 0]


def test_muted_node_feeds_nothing():
    found = inputs(through(node(2, "Patch", mode=MUTED), slot=1))
    assert set(found) == {"1", "3"}
    assert "model" not in found["3"]


@pytest.mark.parametrize(("mode", "steps"), [(0, 9), (MUTED, 4)])
def test_primitive_through_a_reroute(mode, steps):
    nodes = [node(1, "PrimitiveNode", [9, "fixed"], mode), node(2, "Reroute"), node(3, "Sample", [0, "fixed", 4])]
    assert inputs(graph(nodes, (1, 0, 2, 0), (2, 0, 3, 1)))["3"]["steps"] == steps


@pytest.mark.parametrize(
    ("values", "proxies", "scale"),
    [([], None, 0.25), ([2.0], None, 2.0), ([9, 3.0], [["1", "other"], ["-1", "amount"]], 3.0)],
)
def test_subgraph(values, proxies, scale):
    document = with_subgraph(values)
    document["nodes"][1]["properties"] = {"proxyWidgets": proxies}
    found = inputs(document)
    assert found["2:1"] == {"model": ["1", 0], "scale": scale}
    assert found["3"]["model"] == ["2:1", 0]


def test_bypassed_subgraph():
    found = inputs(with_subgraph(mode=BYPASSED))
    assert set(found) == {"1", "3"}
    assert found["3"]["model"] == ["1", 0]


def test_nested_subgraph_used_twice():
    document = with_subgraph()
    nodes = [node(5, "sub", [1.0]), node(6, "sub", [2.0])]
    outer = subgraph(nodes, (-10, 0, 5, 0), (5, 0, 6, 0), (6, 0, -20, 0), name="outer")
    document["definitions"]["subgraphs"].append(outer)
    document["nodes"][1]["type"] = "outer"
    found = inputs(document)
    assert found["2:5:1"] == {"model": ["1", 0], "scale": 1.0}
    assert found["2:6:1"] == {"model": ["2:5:1", 0], "scale": 2.0}
    assert found["3"]["model"] == ["2:6:1", 0]


def nested(levels, uses):
    levels = [{"id": f"s{n}", "nodes": [node(i, f"s{n + 1}") for i in range(uses)]} for n in range(levels)]
    return graph([node(1, "s0")], definitions={"subgraphs": levels})


def long_prompt_in_nested_subgraphs():
    document = nested(levels=8, uses=2)
    document["definitions"]["subgraphs"][-1]["nodes"] = [node(1, "Sample", [0, "fixed", 1, "a cat " * 170_000])]
    return document


def feeding(source, values=()):
    return graph([source, node(2, "Sample", values)], (1, 0, 2, 0))


@pytest.mark.parametrize("mode", [MUTED, BYPASSED])
@pytest.mark.parametrize("kind", ["Patch", "NotInstalled", "other"])
def test_an_inactive_node_in_a_subgraph_keeps_its_place_among_the_promoted_values(kind, mode):
    idle = node(1, "Patch", [0.1], mode) | {"type": kind}
    idle["inputs"][2]["widget"] = {"name": "scale"}
    inside = subgraph([idle, node(2, "Patch", [0.2])], (-10, 0, 1, 2), (-10, 1, 2, 2))
    document = graph([node(5, "sub", [1.5, 7])], definitions={"subgraphs": [inside, subgraph([], name="other")]})
    assert inputs(document) == {"5:2": {"scale": 7}}


def test_values_that_only_the_page_knows_are_passed_on_if_the_file_names_them():
    named = {"divider": {}, "lora_1": LORA, "control_after_generate": "fixed"}
    stack = node(1, "Stack", named.values()) | {"widgets_values_named": named}
    assert inputs(feeding(stack))["1"] == {"divider": {}, "lora_1": LORA}


@pytest.mark.parametrize(
    ("values", "named"),
    [
        (["press", 3], {"button": "press", "scale": 3}),
        ([3], {"old": 3}),
        ([3], {"scale": 1}),
        ([3, ""], {"a": "", "scale": 3}),
    ],
    ids=["page-widget-first", "renamed-since", "list-edited", "keys-sorted"],
)
def test_saved_names_are_used_while_they_fit_the_node(values, named):
    assert inputs(feeding(node(1, "Patch", values) | {"widgets_values_named": named}))["1"]["scale"] == 3


def test_an_upload_button_shifts_nothing():
    assert inputs(feeding(node(1, "Open", ["a.png", "image", 90])))["1"] == {"file": "a.png", "turn": 90}


def test_nodes_and_values_that_cannot_affect_the_run_are_ignored():
    document = feeding(node(1, "Load", [FILE, None, ""]))
    document["nodes"] += [node(3, "Groups Bypasser"), node(4, "Anything Everywhere"), node(5, "Stack", [LORA])]
    assert set(inputs(document)) == {"1", "2", "5"}


@pytest.mark.parametrize("leftover", ["shown text", True, [False, True], LORA])
@pytest.mark.parametrize(
    "origin", [{"python_module": "nodes"}, {"python_module": "comfy_extras.nodes_sag"}, {"category": "OneDiff"}]
)
def test_stock_nodes_and_ours_ignore_leftover_values(origin, leftover):
    document = feeding(node(1, "Load", [FILE, leftover]))
    assert to_prompt(document, INFO | {"Load": INFO["Load"] | origin})["1"]["inputs"] == {"name": FILE}
    with pytest.raises(WorkflowError, match="only the page knows"):
        to_prompt(document, INFO)


def test_the_stock_node_that_takes_undeclared_inputs_does_not_lose_them():
    combo = INFO["Load"] | {"name": "CustomCombo", "python_module": "comfy_extras.nodes_logic"}
    with pytest.raises(WorkflowError, match="only the page knows"):
        to_prompt(feeding(node(1, "Load", ["b", 1, "a", "b"])), INFO | {"Load": combo})


def test_saved_previews_are_ignored_on_any_node():
    preview = {"name": "A", "selected": True, "url": "/api/view?filename=a.png&type=temp&subfolder=&rand=0.5"}
    assert inputs(feeding(node(1, "Stack", [[preview, preview | {"name": "B"}]])))["1"] == {}
    for other in (LORA, preview | {"url": "style.safetensors"}, preview | {"strength": 1}):
        with pytest.raises(WorkflowError, match="only the page knows"):
            inputs(feeding(node(1, "Stack", [[preview, other]])))


def test_a_changed_value_is_written_where_the_page_reads_it():
    from onediff_comfy.runner.workflow.edit import with_values

    document = with_subgraph([2.0])
    document["nodes"][2]["widgets_values"] = [1, "fixed", 4]
    before = copy.deepcopy(document)
    found = inputs(with_values(document, {("2:1", "scale"): 9.0, ("3", "steps"): 8}, INFO))
    assert (found["2:1"]["scale"], found["3"]["steps"], document) == (9.0, 8, before)


def test_a_value_that_two_nodes_share_is_not_changed_for_one():
    from onediff_comfy.runner.workflow.edit import with_values

    nodes = [node(1, "PrimitiveNode", [9, "fixed"]), node(2, "Sample"), node(3, "Sample")]
    assert with_values(graph(nodes, (1, 0, 2, 1), (1, 0, 3, 1)), {("2", "steps"): 4}, INFO) is None


def api(**nodes):
    return {name: {"class_type": kind, "inputs": values} for name, (kind, values) in nodes.items()}


@pytest.mark.parametrize(
    ("name", "expected"),
    [("xl\\base.safetensors", FILE), ("xl/base.safetensors", FILE), ("a/b.c", "a/b.c"), ("x\\y", "x\\y")],
)
def test_model_paths_from_another_system(name, expected):
    assert inputs(api(a=("Load", {"name": name})))["a"]["name"] == expected


def test_api_format_passes_through():
    document = api(a=("Load", {"name": FILE}), b=("Sample", {"model": ["a", 0], "text": "{a|b} c:\\d.e"}))
    assert to_prompt(document, INFO) == to_prompt({"prompt": document, "client_id": "x"}, INFO) == document


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ({}, "no nodes"),
        ({"name": "a package"}, "Not a ComfyUI workflow.*'name'"),
        (
            graph([node(4, "Samplee") | {"properties": {"Node name for S&R": "Samplee"}}]),
            r"node 4 \(Samplee\)\. Did you mean Sample\?",
        ),
        (api(a=("Foo", {}), b=("Bar", {})), r"node a \(Foo\), node b \(Bar\)\. Install"),
        (graph([node(4, "workflow>mine")]), "Group nodes are not supported"),
        (graph([node(4, "6f1c2a54-0d5e-4c1b-9a57-3b1f0c7d8e21")]), "Unknown node type: node 4"),
        (feeding(node(1, "Get")), r"node 1 \(Get\).*only on the page"),
        (feeding(node(1, "Scene", ["upload3dmodel", "clear", "", 512])), r"node 1 \(Scene\).*'view'.*LOAD_3D.*API"),
        (feeding(node(1, "Stack", [{}, LORA, ""])), r"node 1 \(Stack\).*style.safetensors.*API"),
        (with_subgraph([1.0, 2.0]), r"node 2 \(sub\).*\[2.0\]"),
        (
            graph([node(1, "Load"), node(2, "Anything Everywhere"), node(3, "Sample")], (1, 0, 2, 0)),
            r"node 2 \(Anything Everywhere\).*API",
        ),
        (long_prompt_in_nested_subgraphs(), "limit of 16 MiB"),
        (feeding(node(1, "Load", ["x" * 2**20]), [0, "fixed", 1, "", "%Loader.name%" * 99]), "limit of 16 MiB"),
        (graph([node(4, "Load"), node(4, "Load")]), "Two nodes have the id 4"),
        (graph([node(4, "Load") | {"inputs": "x"}]), r"inputs of node 4 \(Load\) should be a list"),
        (api(a=("Patch", {"model": ["b", 0]})), r"'model' of node a \(Patch\) is linked to node b, which is not"),
        (api(a=("Patch", {"model": ["b", 2]}), b=("Load", {})), r"output 2, which node b \(Load\) lacks"),
        (api(a=("Patch", {"model": ["b"]})), r"'model' of node a \(Patch\) should be a value or"),
        (api(a=("Patch", {"model": ["b", 0]}), b=("Patch", {"model": ["a", 0]})), r"cycle: .*a \(Patch\) -> node b"),
        (
            graph([node(1, "Reroute"), node(2, "Sample")], (1, 0, 1, 0), (1, 0, 2, 0)),
            r"node 2 \(Sample\) run in a cycle",
        ),
        (graph([node(1, "sub")], definitions={"subgraphs": [subgraph([node(2, "sub")])]}), "1:2.*contains itself"),
        (nested(levels=33, uses=1), "limit of 32 levels"),
        (nested(levels=30, uses=2), "limit of 10,000 nodes"),
        ({str(n): {} for n in range(10_001)}, "limit of 10,000 nodes"),
    ],
)
def test_error_names_the_node_and_the_cause(document, message):
    with pytest.raises(WorkflowError, match=message):
        to_prompt(document, INFO)


@seeded
@given(st.lists(st.sampled_from(["Reroute", "bypassed", "Patch"]), max_size=12), st.data())
def test_a_chain_keeps_exactly_its_active_nodes_in_any_saved_order(steps, data):
    nodes, wires, active = [node(0, "Load")], [], ["0"]
    for number, step in enumerate([*steps, "Patch"], 1):
        nodes.append(node(number, "Patch", mode=BYPASSED) if step == "bypassed" else node(number, step))
        wires.append((number - 1, 0, number, 0 if step == "Reroute" else 1))
        active += [str(number)] * (step == "Patch")
    found = inputs(graph(data.draw(st.permutations(nodes)), *data.draw(st.permutations(wires))))
    assert set(found) == set(active)
    assert [found[name]["model"] for name in active[1:]] == [[name, 0] for name in active[:-1]]


def places(value):
    for key in range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ():
        yield value, key
        yield from places(value[key])


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-21, 5) | st.floats(-9, 9) | st.sampled_from(["", "-1", "1", "sub", *INFO]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["id", "name", "type"]), inner),
    max_leaves=4,
)


@settings(seeded, max_examples=400)
@given(
    st.sampled_from([with_subgraph([1.0]), with_subgraph(mode=BYPASSED), to_prompt(with_subgraph(), INFO)]), st.data()
)
def test_corrupt_document_gives_a_valid_prompt_or_a_workflow_error(intact, data):
    document = copy.deepcopy(intact)
    for _ in range(data.draw(st.integers(1, 3))):
        spots = list(places(document))
        container, key = spots[data.draw(st.integers(0, len(spots) - 1))]
        container[key] = data.draw(JSON)
    before = copy.deepcopy(document)
    try:
        prompt = to_prompt(document, INFO)
    except WorkflowError as error:
        assert "\n" not in str(error)
    else:
        assert to_prompt(prompt, INFO) == prompt
    assert document == before
