from onediff_comfy.deploy.report import Report
from onediff_comfy.graph.fallback import Reason
from onediff_comfy.host import status


def stock(model, cause):
    report = Report(model, "stock", reasons={Reason(cause): set()})
    status.track(report)
    return report


def test_a_node_shows_only_the_lines_of_its_last_execution_and_as_text(comfyui, monkeypatch):
    import server
    from comfy_execution.utils import CurrentNodeContext

    sent = []
    monkeypatch.setattr(server.PromptServer.instance, "send_progress_text", lambda text, node: sent.append(text))
    with CurrentNodeContext("first", "reused"):
        status.say("reused", "a booster's remark")
        status.publish("reused", stock("UNet", "of <lambda> & co"))
    assert sent[-1] == "a booster's remark\nUNet runs as stock because of &lt;lambda&gt; &amp; co"
    with CurrentNodeContext("second", "reused"):
        status.begin("reused")
    status.publish("reused", stock("VAE", "of this"))
    assert sent[-1] == "VAE runs as stock because of this"
    assert len(status.take_reports()) >= 2
