"""`notes/examples/service.py`, as real servers that are deployed again in mid-conversation."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests.support.processes import ROOT, needs_landlock
from tests.support.waiting import block_until

httpx = pytest.importorskip("httpx")


@contextmanager
def deployed(folder, place):
    log = folder / "log"
    env = {**os.environ, "PYTHONPATH": str(ROOT), "JOURNAL": str(place), "PORT": "0"}
    command = [sys.executable, ROOT / "notes/examples/service.py"]
    with log.open("w") as output, subprocess.Popen(command, cwd=folder, env=env, stderr=output) as server:
        try:
            block_until(lambda: "running on" in log.read_text() or server.poll() is not None)
            url = re.search(r"http://127.0.0.1:\d+", log.read_text())
            assert url, log.read_text()
            with httpx.Client(base_url=url[0], timeout=120, trust_env=False) as client:
                yield client
        finally:
            server.terminate()
    assert "Traceback" not in log.read_text()


@pytest.mark.slow
@needs_landlock
def test_uploads_charts_and_an_approval_that_survives_a_deploy(tmp_path, place):
    def say(conversation, prompt):
        return client.post(f"/conversations/{conversation}", json={"prompt": prompt})

    def decide(approval, approve):
        return client.post(f"/approvals/{approval['id']}", json={"approve": approve})

    with deployed(tmp_path, place) as client:
        sales = b"month,amount\nJan,120\nFeb,900\n"
        assert client.put("/conversations/ann/files/sales.csv", content=sales).status_code == 204
        assert "chart.png" in say("ann", "Chart my sales.").json()["answer"]
        assert "FileNotFoundError" in say("bob", "Chart my sales.").json()["answer"]
        waiting = say("ann", "Refund my largest sale.").json()
        (approval,) = waiting["approvals"]
        assert (waiting["status"], approval["arguments"]) == ("waiting", {"amount": 900})

    with deployed(tmp_path, place) as client:
        assert client.get("/conversations/ann/files/chart.png").content.startswith(b"\x89PNG")
        assert client.get("/approvals").json() == [approval]
        assert decide(approval, "no").status_code == 422
        assert "Refunded 900." in decide(approval, True).json()["answer"]
        assert decide(approval, False).status_code == 404
        (approval,) = say("ann", "Refund it again.").json()["approvals"]
        assert "The manager said no." in decide(approval, False).json()["answer"]

        assert client.get("/conversations/bob/files/chart.png").status_code == 404
        assert client.get("/conversations/%2E%2E/files/log").status_code == 422
        assert [say("cy", prompt).status_code for prompt in (" ", None)] == [422, 422]
