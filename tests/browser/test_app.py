"""The playground, served by the real `trainwatch app`."""

import re
import sys

import psutil
from playwright.sync_api import expect


def test_start_frames_stop_and_a_second_run(serve, page, tmp_path_factory):
    command = [sys.executable, "-m", "trainwatch_widgets", "app", "--port={port}", "--no-browser"]
    server = serve(command, env={"TMPDIR": str(tmp_path_factory.mktemp("app"))})
    listening = [c for c in server.process.net_connections() if c.status == psutil.CONN_LISTEN]
    assert {c.laddr.ip for c in listening} == {"127.0.0.1"}
    page.goto(server.url)
    start, stop = page.locator(".tw-app-start"), page.locator(".tw-app-stop")
    dashboard, status = page.locator(".trainwatch"), page.locator(".tw-app-status")
    expect(stop).to_be_disabled()
    assert "import" not in page.inner_text("body")

    epochs = page.locator(".tw-app-field", has_text="Epochs")
    epochs.locator(".noUi-handle").press("End")
    expect(epochs).to_contain_text("300")
    start.click()
    expect(dashboard).to_have_attribute("data-status", "training")
    for _ in range(2):
        frames = int(dashboard.get_attribute("data-frames"))
        page.wait_for_function(
            "n => document.querySelector('.trainwatch').dataset.frames > n", arg=frames
        )
    expect(page.locator(".tw-app-figures")).to_contain_text(re.compile(r"\d+ of 359 are wrong"))
    assert page.locator(".bqplot .dot").count() >= 359

    stop.click()
    expect(dashboard).to_have_attribute("data-status", "stopped")
    expect(status).to_contain_text("Stopped after")
    expect(stop).to_be_disabled()

    page.get_by_role("button", name="Vanishing gradients").click()
    start.click()
    expect(page.locator(".tw-finding").first).to_contain_text(re.compile("gradient", re.I))
    expect(dashboard).to_have_count(1)
    expect(dashboard).to_contain_text("Vanishing gradients")
    assert page.errors == []
