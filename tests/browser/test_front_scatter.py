from playwright.sync_api import expect

SET_UP = """
import pathlib, time
import keras
import trainwatch_widgets as tw

front = tw.training.ParetoFront("front", ["val_loss", "cost"], "min")
front.set_model(keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)]))
figure = front.scatter()
figure
"""
TRAIN = """
front.on_train_begin()
for epoch, (loss, cost) in enumerate([(0.9, 10), (0.8, 30), (0.5, 25), (0.7, 50), (0.3, 60)]):
    front.on_epoch_end(epoch, {"val_loss": loss, "cost": cost})
    while epoch == 0 and not pathlib.Path("go").exists():
        time.sleep(0.05)
    time.sleep(0.3)  # each is drawn by itself, so the points change places
front.on_train_end()
"""


def test_the_front_grows_in_a_busy_cell_and_a_click_selects(lab, page, tmp_path):
    notebook = lab.open(page, [SET_UP, TRAIN, "print(figure.checkpoint)"])
    notebook.run(0)
    figure = notebook.cell(0).locator(".bqplot.figure")
    expect(figure).to_contain_text("0 checkpoints", timeout=120_000)
    notebook.run(1)
    expect(figure).to_contain_text("1 checkpoint", timeout=120_000)
    (tmp_path / "go").touch()
    notebook.wait_for_cell(1)
    points = figure.locator(".object_grp").filter(has_text="epoch").locator(".dot")
    expect(points).to_have_count(3, timeout=60_000)
    for epoch in (1, 5, 3):
        point = figure.locator(".object_grp").filter(has_text=f"epoch {epoch}").locator(".dot")
        point.click()
        expect(figure).to_contain_text(f"epoch {epoch} selected", timeout=60_000)
        expect(point).to_have_css("fill", "rgb(232, 113, 10)")
    notebook.run(2)
    assert "epoch=0003-val_loss=0.5-cost=25.keras" in str(notebook.wait_for_cell(2))
    assert page.errors == []
