/** The size of each layer's activation and gradients, from the first layer to the last. */
import { computed } from "@preact/signals-core";
import { axes } from "../chart/axes";
import { number, when, words } from "../chart/format";
import { cellAt } from "../chart/heatmap";
import { type Key, legend } from "../chart/legend";
import { line } from "../chart/lines";
import { bands, extent, fit } from "../chart/scale";
import { inset, type Reading } from "../chart/surface";
import { dashes, nth } from "../chart/theme";
import type { Row } from "../data/run";
import { column } from "../data/stats";
import type { Panel } from "../shell/card";
import { isSelected, noFrames } from "./selection";

const SHOWN = ["activation", "activation_gradient", "gradient"];

export const depth: Panel = {
  name: "depth",
  title: "Depth profile",
  help: "The RMS of each layer's output and gradients at the cursor, with the first frame as a faint ghost: a level line is healthy, and a steep slope is a signal that vanishes or explodes with depth.",
  mount(card, app) {
    const log = card.toggle("log", true);
    // The deepest run lays out the axis, and the others' layers are matched to its own.
    const layout = computed(() => {
      const base = app.runs.reduce((a, b) =>
        b.schema.layers.length > a.schema.layers.length ? b : a,
      );
      const names = base.schema.layers
        .map((layer) => layer.name)
        .filter((name) => SHOWN.some((kind) => base.schema.own(kind, name).length));
      const groups = app.runs.map(({ schema }) =>
        SHOWN.map((kind) =>
          names.map((name) => ({
            name,
            tensors: schema.own(kind, schema.counterpart(name, base.schema) ?? "/"),
          })),
        ),
      );
      return { base, names, groups };
    });
    card.subject(() => {
      const row = app.rowAt(app.run.frames);
      return row ? `RMS at ${when(row)}` : "";
    });
    card.draw((s) => {
      if (noFrames(s)) return;
      const { base, names, groups } = layout.value;
      if (!names.length) return s.message("No activations or gradients were recorded.");
      const profiles = app.runs.flatMap((run) => {
        const now = app.rowAt(run.frames, run);
        return (now ? SHOWN : []).flatMap((kind, k) => {
          if (!now || !run.schema.groups(kind).length) return [];
          const at = (row: Row) =>
            column(row, run.schema, groups[run.index][k], "rms", `depth ${kind}`);
          const ghost = app.comparing || now === run.frames[0] ? undefined : at(run.frames[0]);
          const label = app.comparing ? `${run.name}: ${words(kind)}` : words(kind);
          const style = {
            colour: nth(s.theme, app.comparing ? run.index : k),
            dash: dashes(app.comparing ? k : 0),
          };
          return [{ run, kind, label, step: now.step, values: at(now), ghost, ...style }];
        });
      });
      const all = profiles.flatMap(({ values, ghost }) => (ghost ? [values, ghost] : [values]));
      const keys = SHOWN.flatMap((kind, k): Key[] =>
        profiles.some((p) => p.kind === kind)
          ? [
              {
                label: words(kind),
                ...(app.comparing ? { dash: dashes(k) } : { colour: nth(s.theme, k) }),
              },
            ]
          : [],
      );
      if (app.comparing)
        keys.push(...app.runs.map((run) => ({ label: run.name, colour: nth(s.theme, run.index) })));
      else if (profiles[0]?.ghost)
        keys.push({ label: when(app.run.frames[0]), dash: [3, 3], alpha: 0.6 });
      if (all.some((values) => values.includes(Infinity)))
        keys.push({ label: "NaN/∞", shape: "cross" });
      if (log.value && all.some((values) => values.includes(0)))
        keys.push({ label: "zero", shape: "ring" });

      const x = bands(names.length, (index) => names[index]);
      const frame = axes(s, legend(s, s.box, keys), x, fit(extent(all), log.value));
      const picked = names.map(isSelected(app, base));
      if (picked.includes(true)) {
        const [from, to] = [frame.px(picked.indexOf(true)), frame.px(picked.lastIndexOf(true) + 1)];
        s.fill({ ...frame.box, x: from, w: Math.max(to - from, 2) }, s.theme.accent, 0.12);
      }
      const xs = names.map((_, index) => frame.px(index + 0.5));
      s.clip(inset(frame.box, -4), () => {
        for (const { ghost, colour } of profiles) {
          if (ghost) line(s, frame, xs, ghost, { colour, width: 1, dash: [3, 3], alpha: 0.45 });
        }
        for (const each of profiles)
          line(s, frame, xs, each.values, { ...each, dots: names.length < 40 });
      });
      const under = (px: number) => cellAt(frame.box, names.length, 1, px, 0)[0];
      s.regions.push({
        box: frame.box,
        hover: (px): Reading => ({
          title: names[under(px)],
          lines: profiles
            .filter(({ values }) => !Number.isNaN(values[under(px)]))
            .map(({ label, values, ghost, colour }) => {
              const start = ghost ? ` (from ${number(ghost[under(px)])})` : "";
              return [label, number(values[under(px)]) + start, colour];
            }),
        }),
        click(px) {
          app.layer.value = names[under(px)];
        },
      });
      s.tabulate(["run", "step", "kind", "layer", "rms"], () =>
        profiles.flatMap((p) =>
          names.map((name, i) => [p.run.name, p.step, p.kind, name, p.values[i]]),
        ),
      );
    });
  },
};
