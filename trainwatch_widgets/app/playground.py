"""The playground's page: the form on the left, and the run that it starts on the right."""

import contextlib
import html
import threading
from importlib import import_module, resources
from typing import TYPE_CHECKING, Any

import ipywidgets as ipw
import numpy as np

from ..widgets.dashboard import Dashboard
from .controls import Controls
from .datasets import CREDITS, DATASETS
from .figures import Accuracy, Predictions

if TYPE_CHECKING:
    from .trial import Trial

_TITLE = (
    "<h1>trainwatch <span>playground</span></h1>"
    "<p>Train a small Keras model, and see inside it while it learns, or fails to.</p>"
)
_WELCOME = (
    "<h2>Pick a preset and press Start</h2>"
    "<p>The loss, each layer's gradients and the activity of every unit appear here as the model "
    "trains. If something goes wrong, the dashboard says what, where it began and what to try.</p>"
    "<p>In your own notebook, this is one argument:</p>"
    "<code>model.fit(x, y, callbacks=[tw.Watch()])</code>"
)


class Playground(ipw.VBox):
    """Pick a model or a preset, press Start, and watch it train in the background."""

    def __init__(self) -> None:
        self._trial: Trial | None = None
        self._dashboard: Dashboard | None = None
        self._controls = controls = Controls()
        self._accuracy, self._predictions = Accuracy(), Predictions()
        self._start = ipw.Button(description="Start").add_class("tw-app-start")
        self._stop = ipw.Button(description="Stop", disabled=True).add_class("tw-app-stop")
        self._start.on_click(self._begin)
        self._stop.on_click(self._end)
        self._status = ipw.HTML().add_class("tw-app-status")
        self._credit = ipw.HTML().add_class("tw-app-credit")
        ipw.dlink((controls.fields["data"], "value"), (self._credit, "value"), _credit)
        self._stage = ipw.VBox([ipw.HTML(_WELCOME).add_class("tw-app-welcome")])
        self._figures = ipw.Box([self._accuracy.card, self._predictions.card])
        self._figures.add_class("tw-app-figures")
        self._main = ipw.VBox([self._stage]).add_class("tw-app-main")
        side = [
            ipw.HTML("<h3>Presets</h3>"),
            controls.preset,
            controls.hint,
            ipw.HTML("<h3>Recipe</h3>"),
            *controls.fields.values(),
            ipw.HBox([self._start, self._stop]).add_class("tw-app-buttons"),
            self._status,
            self._credit,
        ]
        body = [
            ipw.VBox(side).add_class("tw-app-card").add_class("tw-app-side"),
            self._main,
        ]
        style = resources.files(__package__).joinpath("style.css").read_text("utf-8")
        head = ipw.HTML(f"<style>{style}</style>{_TITLE}").add_class("tw-app-head")
        super().__init__([head, ipw.Box(body).add_class("tw-app-body")])
        self.add_class("tw-app")
        # TensorFlow takes seconds to import: let that pass while the page is being read.
        self._loading = threading.Thread(target=import_module, args=(f"{__package__}.trial",))
        self._loading.start()

    def _begin(self, _: Any = None) -> None:
        self._start.disabled = True
        try:
            self._status.value = "Loading TensorFlow…" if self._loading.is_alive() else "Starting…"
            self._loading.join()
            self._discard()
            self._train()
        except Exception as error:  # the page has no cell in which to show it
            self._status.value = html.escape(f"Could not start. {type(error).__name__}: {error}")
        finally:
            self._start.disabled = False

    def _train(self) -> None:
        from .trial import Trial

        recipe = self._controls.recipe
        data = DATASETS[recipe.data]()
        trial = Trial(self._controls.preset.value or "Your recipe", recipe, data)
        old, self._dashboard = self._dashboard, Dashboard(trial.watch)
        self._stage.children = [self._dashboard]
        self._main.children = [self._stage, self._figures]
        if old is not None:
            old.layout.close()
            old.close()
        self._accuracy.reset(recipe.epochs)
        self._predictions.reset(data)
        self._start.description, self._stop.disabled = "Restart", False
        self._status.value = f"Training {trial.network.count_params():,} parameters."
        trial.start(self._show_epoch)
        self._trial = trial
        self._waiter = threading.Thread(target=self._wait, args=(trial,), daemon=True)
        self._waiter.start()

    def _show_epoch(self, training: list[float], held_out: list[float], logits: np.ndarray) -> None:
        self._accuracy.show(training, held_out)
        self._predictions.show(logits)

    def _wait(self, trial: "Trial") -> None:
        with contextlib.suppress(Exception):  # the Dashboard shows it
            trial.fit.wait()
        info = trial.watch.run.info
        self._status.value = f"{info['status'].capitalize()} after {info['step'] + 1:,} steps."
        self._start.description, self._stop.disabled = "Start", True

    def _end(self, _: Any = None) -> None:
        if self._trial is not None:
            self._trial.fit.stop()

    def _discard(self) -> None:
        if self._trial is not None:
            self._trial.fit.stop()
            self._waiter.join()
            self._trial = None


def _credit(data: str) -> str:
    return f"Data: {CREDITS[data]} A fifth is held out; the rest is repeated with a little noise."
