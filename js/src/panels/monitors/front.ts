/** The checkpoints that no other beats on every metric. */
import { axes } from "../../chart/axes";
import { number, plural } from "../../chart/format";
import { line } from "../../chart/lines";
import { ring } from "../../chart/marks";
import { extent, fit } from "../../chart/scale";
import type { About } from "../../data/documents";
import type { Panel } from "../../shell/card";
import { lone } from "./logged";
import { atCursor } from "./record";

interface Front {
  labels: string[];
  modes: string[];
}

export function front(name: string, about: About): Panel[] {
  const help = "Each dot is a kept checkpoint: no other epoch so far is better on every metric.";
  return lone(name, about, help, (card, app) =>
    atCursor<Front>(card, app, name, "", (s, box, { run, row, about: { labels, modes } }) => {
      const [[count, width], epochs] = [row.shape("values"), row.array("epochs")];
      if (!count) return s.message("No checkpoint is kept yet.", box);
      const points = Array.from(epochs, (epoch, i) => ({
        epoch: epoch + 1,
        values: Array.from(row.array("values").subarray(i * width, (i + 1) * width)),
      })).sort((a, b) => a.values[0] - b.values[0]);
      const [xs, ys] = [0, 1].map((k) => points.map(({ values }) => values[k]));
      const [x, y] = [xs, ys].map((values) => fit(extent([values]), false, 0.1));
      const above = s.footer(box, [plural(count, "checkpoint")]);
      const frame = axes(s, above, x, y, { xTitle: labels[0], yTitle: labels[1] });
      if (width === 2) {
        // The stairs bound what the front beats.
        const corner = modes[0] === "min" ? 1 : 0;
        const steps = Array.from({ length: 2 * count - 1 }, (_, i) => i);
        const across = steps.map((i) => frame.px(xs[(i + corner) >> 1]));
        const up = steps.map((i) => ys[(i + 1 - corner) >> 1]);
        line(s, frame, across, up, { colour: s.theme.accent, alpha: 0.5 });
      }
      for (let i = 0; i < count; i++)
        ring(s, frame.px(xs[i]), frame.py(ys[i]), s.theme.accent, true, 4);
      s.regions.push({
        box: frame.box,
        hover(px, py) {
          const away = xs.map((_, i) => Math.hypot(frame.px(xs[i]) - px, frame.py(ys[i]) - py));
          const { epoch, values } = points[away.indexOf(Math.min(...away))] ?? points[0];
          return {
            title: `epoch ${epoch}`,
            lines: values.map((v, k) => [labels[k], number(v, 4)]),
          };
        },
      });
      s.tabulate(["run", "epoch", ...labels], () =>
        points.map((p) => [run.name, p.epoch, ...p.values]),
      );
    }),
  );
}
