/** The selected layer's type and size, and its main figures at the cursor. */
import type { App } from "../app";
import { compact, number } from "../chart/format";
import { within } from "../data/schema";
import { drawn } from "../data/stats";
import type { Scope } from "../reactive";
import { h, write } from "./dom";

const FIGURES = [
  ["output RMS", "activation", "rms"],
  ["gradient RMS", "gradient", "rms"],
  ["update ratio", "update", "ratio"],
];

export function inspector(app: App, scope: Scope): HTMLElement {
  const [name, type] = [h("strong"), h("span")];
  const labels = ["shape", "parameters", ...FIGURES.map(([label]) => label)];
  const values = labels.map(() => h("b"));
  const lines = labels.map((label, i) => h("div", {}, h("span", {}, label), values[i]));
  const element = h("div.tw-inspector", {}, name, type, ...lines);
  scope.rebuild((inner) => {
    const { run } = app;
    const { schema } = run;
    const selected = app.layerIn(run) ?? "";
    const layer = schema.layer(selected);
    const inside = schema.layers.filter((each) => within(each.name, selected));
    element.hidden = !selected;
    element.title = selected;
    write(name, selected);
    write(type, [layer?.type ?? "Group", layer?.activation].filter(Boolean).join(", "));
    const shape = layer?.output_shapes[0]?.slice(1).map((size) => size ?? "?");
    write(values[0], shape?.join("×") || "–");
    write(values[1], compact(inside.reduce((sum, each) => sum + each.parameters, 0)));
    const tensors = FIGURES.map(([, kind]) => schema.select(kind, selected));
    inner.follow(() => {
      const row = app.rowAt(run.frames);
      FIGURES.forEach(([, , statistic], i) => {
        write(values[i + 2], row ? number(drawn(row, schema, tensors[i], statistic), 2) : "–");
      });
    });
  });
  return element;
}
