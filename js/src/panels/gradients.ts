/** Gradient magnitude over time: the whole model's, and every layer's on one scale. */
import { computed } from "@preact/signals-core";
import { grid } from "../chart/bars";
import { type Key, legend } from "../chart/legend";
import { lineChart, type Series } from "../chart/lines";
import { extent, fit } from "../chart/scale";
import { type Box, inset, type Surface } from "../chart/surface";
import { dashes, nth } from "../chart/theme";
import type { Run } from "../data/run";
import { column } from "../data/stats";
import type { Panel } from "../shell/card";
import { bandsOf, isSelected, noFrames, notRecorded, partMenu, rowsInView } from "./selection";

/** A run's bands, in that run's colour. Among several runs, only the std band is kept. */
export function banded(s: Surface, of: ReturnType<typeof bandsOf>, label: string): Series {
  const { index, name } = of.run;
  const style = { colour: nth(s.theme, index), dash: dashes(index) };
  if (!s.app.comparing) return { ...of, ...style, label };
  return { ...of, ...style, label: name, bands: [{ ...of.bands[1], alpha: 0.12 }] };
}

export function bandKeys(s: Surface, label: string): Key[] {
  const colour = nth(s.theme, 0);
  if (s.app.comparing) {
    return s.app.runs.map(({ name, index }) => ({
      label: name,
      colour: nth(s.theme, index),
      dash: dashes(index),
    }));
  }
  return [
    { label, colour },
    { label: label.includes("|") ? "+ std" : "± std", colour, shape: "box", alpha: 0.34 },
    { label: "min to max", colour, shape: "box", alpha: 0.14 },
  ];
}

/** The title of one small chart, which selects its layer. Returns the box below it. */
export function cellTitle(s: Surface, box: Box, run: Run, name: string, after = ""): Box {
  const selected = isSelected(s.app, run)(name);
  const rest = after
    ? s.text(after, box.x + box.w, box.y + 8, { align: "right", size: 10 }) + 6
    : 0;
  const colour = selected ? s.theme.accent : s.theme.ink;
  s.text(name, box.x, box.y + 8, { colour, bold: selected, most: box.w - rest });
  s.regions.push({
    box,
    hover: () => ({ title: name, lines: [] }),
    click() {
      s.app.layer.value = name;
    },
  });
  return inset(box, 14, 0, 0, 0);
}

export const gradients: Panel = {
  name: "gradients",
  title: "Whole-model gradient",
  help: "The mean magnitude of all gradient elements, inside bands of one standard deviation and of the extremes; a spike in the pale band alone comes from a few elements.",
  mount(card, app) {
    const part = partMenu(card);
    const log = card.toggle("log", true);
    const tensors = computed(() =>
      app.runs.map(({ schema }) => schema.only(part(), schema.select("gradient", null))),
    );
    card.draw((s) => {
      if (noFrames(s)) return;
      if (!tensors.value.some((own) => own.length)) return s.message(notRecorded("gradient"));
      const label = "mean |gradient|";
      const series = app.runs.map((run) =>
        banded(s, bandsOf(run, tensors.value[run.index], true, "model gradient"), label),
      );
      lineChart(s, s.box, { series, log: log.value, keys: bandKeys(s, label) });
    });
  },
};

export const multiples: Panel = {
  name: "bands",
  title: "Gradient by layer",
  help: "Each layer's gradient magnitude with its bands, all on the same scale, so a layer that sits lower than the rest really gets less.",
  mount(card, app) {
    const part = partMenu(card);
    const log = card.toggle("log", true);
    card.draw((s) => {
      if (noFrames(s)) return;
      const groups = app.run.schema.groups("gradient", part());
      if (!groups.length) return s.message(notRecorded("gradient"));
      const [means, peaks] = ["abs_mean", "abs_max"].map((statistic) =>
        extent(
          app.runs.flatMap((run) => {
            const own = run.schema.groups("gradient", part());
            return rowsInView(app, run, run.frames).map((at) =>
              column(run.frames[at], run.schema, own, statistic, `bands ${statistic}`),
            );
          }),
        ),
      );
      const y = fit({ low: 0, high: peaks.high, least: means.least / 5 }, log.value, 0.02);
      const seriesOf = (name: string) =>
        app.runs.map((run) => {
          const { schema } = run;
          const own = schema.own("gradient", schema.counterpart(name, app.run.schema) ?? "/");
          return banded(s, bandsOf(run, schema.only(part(), own), true), name);
        });
      s.tabulate(["run", "layer", "step", "abs_mean", "abs_max"], () =>
        groups.flatMap(({ name }) =>
          seriesOf(name).flatMap(({ run, steps, values, bands }) =>
            Array.from(steps, (step, i) => [
              run.name,
              name,
              step,
              values[i],
              app.comparing ? null : bands?.[0].highs[i],
            ]),
          ),
        ),
      );
      grid(s, inset(s.box, 18, 0, 0, 0), groups.length, { w: 118, h: 88 }, (index, box) => {
        const { name } = groups[index];
        const series = seriesOf(name).map((each) => ({ ...each, width: 1.25 }));
        lineChart(s, cellTitle(s, box, app.run, name), { series, y, keys: [], xTitle: "" });
      });
      legend(s, s.box, bandKeys(s, "mean |gradient|"));
    });
  },
};
