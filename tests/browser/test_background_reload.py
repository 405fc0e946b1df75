"""Background training in real JupyterLab."""

from playwright.sync_api import expect

START = """
import time, keras, numpy as np, trainwatch_widgets as tw

model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1, name="out")])
model.compile(keras.optimizers.SGD(0.01), "mse")
slow = keras.callbacks.LambdaCallback(on_train_batch_begin=lambda batch, logs: time.sleep(0.02))
x = np.random.default_rng(0).normal(size=(640, 4))
watch = tw.Watch(every=20)
fit = watch.start(model, x, x.sum(1), epochs=10**6, callbacks=[slow])
"""
REPORT = """
fit.wait()
print(len(watch.run.steps), f"{float(model.optimizer.learning_rate):.3f}")
"""


def test_a_reload_gets_the_whole_history_back_live_and_the_controls_work(lab, page):
    notebook = lab.open(page, [START, REPORT])
    dashboard = page.locator(".trainwatch")

    def wait_for_more_frames(than):
        newer = "n => document.querySelector('.trainwatch')?.dataset.frames > n"
        page.wait_for_function(newer, arg=than)
        return int(dashboard.get_attribute("data-frames"))

    notebook.run(0)
    before = wait_for_more_frames(3)
    notebook.reload()
    wait_for_more_frames(wait_for_more_frames(before))
    expect(dashboard).to_have_attribute("data-status", "training")

    dashboard.locator("[data-action=pause]").click()
    expect(dashboard).to_have_attribute("data-status", "paused")
    rate = dashboard.locator("input[data-action=learning_rate]")
    rate.fill("0.002")
    rate.press("Enter")
    dashboard.locator("[data-action=resume]").click()
    expect(dashboard).to_have_attribute("data-status", "training")
    dashboard.locator("[data-action=stop]").click()
    expect(dashboard).to_have_attribute("data-status", "stopped")
    expect(dashboard.locator("[data-action=stop]")).to_be_hidden()

    notebook.run(1)
    frames, learning_rate = notebook.wait_for_cell(1)[0]["text"].split()
    expect(dashboard).to_have_attribute("data-frames", frames)
    assert learning_rate == "0.002"
