/** Each layer's path through the information plane. */
import { axes } from "../../chart/axes";
import { number, plural } from "../../chart/format";
import { legend } from "../../chart/legend";
import { extent, fit } from "../../chart/scale";
import { inset } from "../../chart/surface";
import { dashes, nth } from "../../chart/theme";
import type { Panel } from "../../shell/card";
import { paths } from "./paths";
import { atCursor, ownName } from "./record";

interface About {
  layers: string[];
  samples: number;
  clusters: number | null;
}

const NAMES = ["I(X;T)", "I(T;Y)"];

export function informationPlane(name: string): Panel[] {
  const panel: Panel = {
    name: "information_plane",
    title: "Information plane",
    help: "Each path is a layer, from its ring at the start to its dot at the cursor: right is more kept of the input, and up is more known of the labels. Both are estimates.",
    mount(card, app) {
      atCursor<About>(card, app, name, ownName(name, "information_plane"), (s, box, shown) => {
        const { rows, about } = shown;
        const all = about.layers.map((layer, i) => ({
          label: layer,
          layer,
          colour: nth(s.theme, i),
          dash: dashes(i >> 2),
          xs: rows.map((row) => row.array("input")[i]),
          ys: rows.map((row) => row.array("label")[i]),
        }));
        const now = rows.indexOf(shown.row);
        const spoiled = all.filter(({ xs }) => !Number.isFinite(xs[now])).length;
        const bound = about.clusters && `${number(Math.log2(about.clusters))} bits`;
        const above = s.footer(box, [
          ...(spoiled
            ? [[`${plural(spoiled, "layer")} NaN/∞`, s.theme.spoiled] as [string, string]]
            : []),
          bound ? `k-means estimate, at most ${bound}` : "by your estimator",
          `on ${plural(about.samples, "probe sample")}`,
        ]);
        // The legend stands beside the plot, as layers are too many for one line.
        const widest = Math.max(...all.map(({ label }) => s.width(label)));
        const side = Math.min(Math.max(widest, 64) + 24, above.w * 0.36);
        all.slice(0, Math.floor(above.h / 15)).forEach((key, i) => {
          legend(s, { x: above.x + above.w - side, y: above.y + i * 15, w: side, h: 15 }, [key]);
        });
        const x = fit(extent(all.map(({ xs }) => xs)), false, 0.08);
        const y = fit(extent(all.map(({ ys }) => ys)), false, 0.08);
        const titles = { xTitle: NAMES[0], yTitle: `${NAMES[1]} in bits` };
        paths(s, axes(s, inset(above, 0, side + 4, 0, 0), x, y, titles), shown, all, NAMES);
      });
    },
  };
  return [panel];
}
