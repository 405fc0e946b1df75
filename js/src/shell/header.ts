/** The top line: name, status, progress, overhead, and the controls of background training. */
import { duration, number, percent, whole } from "../chart/format";
import { nth } from "../chart/theme";
import type { Info } from "../data/documents";
import type { Run } from "../data/run";
import type { Scope } from "../reactive";
import { h, icon, write } from "./dom";
import type { View } from "./view";

/** The share of the epochs that is done, if that can be known. */
function progress({ status, epoch, epochs, steps_per_epoch, step_in_epoch }: Info): number | null {
  if (!epochs) return null;
  const inEpoch = steps_per_epoch ? step_in_epoch / steps_per_epoch : Number(status === "finished");
  return Math.min((epoch + inEpoch) / epochs, 1);
}

function controls(view: View, scope: Scope, run: Run): HTMLElement {
  const { model } = view.app;
  const send = (action: string, value?: number) => model.send({ action, value, run: run.index });
  const button = (action: string, picture: "play" | "pause" | "stop", label: string) =>
    h(
      "button.tw-button",
      { "data-action": action, onclick: () => send(action) },
      icon(picture),
      label,
    );
  const [pause, resume] = [button("pause", "pause", "Pause"), button("resume", "play", "Resume")];
  let edited = false;
  const rate = h("input", {
    "data-action": "learning_rate",
    inputmode: "decimal",
    size: "7",
    oninput() {
      edited = true;
      rate.setCustomValidity("");
    },
    onchange() {
      const value = Number(rate.value.replace("−", "-"));
      edited = !(rate.value.trim() && value >= 0 && Number.isFinite(value));
      if (!edited) return send("learning_rate", value);
      rate.setCustomValidity("Enter a number that is not negative, such as 0.001 or 3e-4.");
      rate.reportValidity();
    },
  });
  const label = h("label.tw-rate", {}, "learning rate", rate);
  const element = h("span.tw-steer", {}, label, pause, resume, button("stop", "stop", "Stop"));
  scope.follow(() => {
    const offered = run.document("controls");
    element.hidden = !offered || Boolean(model.offline);
    pause.hidden = run.status === "paused";
    resume.hidden = !pause.hidden;
    if (!offered) return;
    const { learning_rate: value, learning_rate_locked: why } = offered;
    rate.disabled = why !== null;
    label.title = why ?? "Type a rate and press Enter.";
    if (!edited) rate.value = value === null ? "" : number(value, 4).replace("−", "-");
  });
  return element;
}

function line(view: View, scope: Scope, run: Run): HTMLElement {
  const { comparing } = view.app;
  const [name, status, filled] = [h("strong.tw-run"), h("span.tw-status"), h("i")];
  const bar = h("span.tw-bar", { role: "progressbar", "aria-label": "Progress" }, filled);
  const [epoch, step, time] = [h("span"), h("span"), h("span")];
  const overhead = h("span", {
    title: "The time that watching takes, as a share of training's own.",
  });
  scope.follow(() => {
    const { info } = run;
    write(name, comparing ? run.name : info.name || "Training run");
    write(status, info.status);
    status.dataset.status = info.status;
    if (comparing) name.style.setProperty("--tw-run", nth(view.theme.value, run.index));
    const done = progress(info);
    const begun = !info.purpose && info.step >= 0 && (info.elapsed > 0 || info.step > 0);
    bar.hidden = done === null;
    bar.setAttribute("aria-valuenow", String(Math.round((done ?? 0) * 100)));
    filled.style.transform = `scaleX(${done ?? 0})`;
    const of = info.epochs ? `/${whole(info.epochs)}` : "";
    write(
      epoch,
      begun ? `epoch ${whole(Math.min(info.epoch + 1, info.epochs ?? Infinity))}${of}` : "",
    );
    write(step, begun ? `step ${whole(info.step)}` : "");
    const left = info.status === "training" && info.remaining !== null;
    write(
      time,
      left ? `${duration(info.remaining ?? 0)} left` : begun ? duration(info.elapsed) : "",
    );
    write(
      overhead,
      info.overhead === null ? "" : `overhead ${percent(Math.max(info.overhead, 0))}`,
    );
  });
  const facts = h(
    "span.tw-facts",
    {},
    ...(comparing ? [step] : [epoch, bar, step, time, overhead]),
  );
  return h("div.tw-line", {}, name, status, facts, controls(view, scope, run));
}

export function header(view: View, scope: Scope): HTMLElement {
  const element = h("div.tw-header");
  element.classList.toggle("tw-comparing", view.app.comparing);
  element.append(...view.app.runs.map((run) => line(view, scope, run)));
  return element;
}
