/** How many weights change sign in one step. */
import { number, whole } from "../../chart/format";
import { fitSeries, lineChart } from "../../chart/lines";
import type { Panel } from "../../shell/card";
import { ownName } from "./record";
import { everyWeight } from "./weights";

const share = (value: number): string => `${number(100 * value)}%`;

export function signFlips(name: string): Panel[] {
  const panel: Panel = {
    name: "sign_flips",
    title: "Sign flips",
    help: "The elements whose sign is opposite after one step; it falls as training settles, and stays high if the learning rate is too large.",
    mount(card) {
      const array = card.select("Measure", card.setting("measure", "share"), [
        ["share", "share"],
        ["count", "count"],
      ]);
      const log = card.toggle("log", false);
      card.subject(() => ownName(name, "sign_flips"));
      card.draw((s) => {
        const chart = everyWeight(s, name, array());
        // One flip in a small bias is a large share, which would flatten all the rest.
        const steady = chart.series.filter((each) => !each.layer || !each.dash?.length);
        const y = fitSeries(s, log.value ? chart.series : steady, log.value);
        if (array() === "count") lineChart(s, s.box, { ...chart, y, format: whole });
        else lineChart(s, s.box, { ...chart, y: { ...y, label: share }, format: share });
      });
    },
  };
  return [panel];
}
