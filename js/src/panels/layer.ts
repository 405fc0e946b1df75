/** Every kind of tensor of the selected layer, over time. */

import { grid } from "../chart/bars";
import { words } from "../chart/format";
import { legend } from "../chart/legend";
import { lineChart } from "../chart/lines";
import { inset } from "../chart/surface";
import { KINDS } from "../data/schema";
import type { Panel } from "../shell/card";
import { banded, bandKeys } from "./gradients";
import { bandsOf, noFrames } from "./selection";

export const layer: Panel = {
  name: "layer",
  title: "Statistics",
  help: "The mean of each of the selected layer's tensors over time, inside bands of one standard deviation and of the extremes; with log on, the same for their magnitudes.",
  mount(card, app) {
    const log = card.toggle("log", false);
    card.subject(() => app.selected);
    card.draw((s) => {
      if (noFrames(s)) return;
      const charts = KINDS.map((kind) => {
        const series = app.runs.flatMap((run) => {
          const tensors = run.schema.select(kind, app.layerIn(run) ?? "/");
          if (!tensors.length) return [];
          return banded(s, bandsOf(run, tensors, log.value, `layer ${kind}`), words(kind));
        });
        return { kind, series };
      }).filter(({ series }) => series.length);
      if (!charts.length) return s.message(`Nothing was recorded for ${app.selected}.`);
      grid(s, inset(s.box, 18, 0, 0, 0), charts.length, { w: 160, h: 92 }, (index, box) => {
        const { kind, series } = charts[index];
        s.text(words(kind), box.x, box.y + 8, { colour: s.theme.ink, most: box.w });
        lineChart(s, inset(box, 14, 0, 0, 0), { series, log: log.value, keys: [], xTitle: "" });
      });
      legend(s, s.box, bandKeys(s, log.value ? "mean |x|" : "mean"));
    });
  },
};
