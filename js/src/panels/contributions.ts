/** The layers with weights as a stack over time, first layer on top. */
import { type Frame, timeAxes } from "../chart/axes";
import { eachRun } from "../chart/bars";
import { percent, when } from "../chart/format";
import { rowFinder } from "../chart/heatmap";
import { placeLabels } from "../chart/labels";
import { type Key, legend } from "../chart/legend";
import { cross, EMPTY, NON_FINITE, paint, ZERO } from "../chart/marks";
import { linear } from "../chart/scale";
import type { Box, Reading, Surface } from "../chart/surface";
import { blend, css, pack, rung } from "../chart/theme";
import { type Bands, bands } from "../data/contributions";
import type { Run } from "../data/run";
import { edges, middles } from "../data/time";
import type { Panel } from "../shell/card";
import { isSelected, noFrames, notRecorded, rowsInView } from "./selection";

const filled = ({ shares }: Bands): boolean => shares.some((share) => share > 0);

/** Fill the stack through some frames. `tops` holds each frame's running totals. */
function stack(s: Surface, frame: Frame, xs: number[], tops: number[][], colours: string[]): void {
  const { ctx } = s;
  const { y, h } = frame.box;
  colours.forEach((colour, layer) => {
    ctx.beginPath();
    for (let i = 0; i < xs.length; i++) ctx.lineTo(xs[i], y + h * tops[i][layer]);
    // Reaching a little under the next band leaves no seam between them.
    for (let i = xs.length - 1; i >= 0; i--) ctx.lineTo(xs[i], y + h * tops[i][layer + 1] + 0.7);
    ctx.fillStyle = colour;
    ctx.fill();
  });
}

function totals({ shares }: Bands): number[] {
  const out = [0];
  for (const share of shares) out.push(out[out.length - 1] + share);
  return out;
}

function drawRun(s: Surface, run: Run, box: Box, mode: string): void {
  const { app, theme } = s;
  const { schema, frames } = run;
  const names = schema.groups("weight").map((group) => group.name);
  const all = frames.map((row) => bands(row, schema, mode));
  const right = Math.min(Math.max(...names.map((name) => s.width(name))) + 16, box.w * 0.3);
  const frame = timeAxes(s, box, linear(0, 1, percent), { right, grid: false });
  const plot = frame.box;
  const colours = names.map((_, i) => {
    const pixel = theme.ramps.depth[rung(i / Math.max(names.length - 1, 1))];
    return css(blend(pixel, pack(theme.page), i % 2 && names.length > 7 ? 0.3 : 0.14));
  });
  const find = rowFinder(s, frame, run, frames);
  if (!all.every(filled)) {
    const gaps = Uint32Array.from(all, (b) => (filled(b) ? EMPTY : b.spoiled ? NON_FINITE : ZERO));
    paint(s, plot, gaps, 1, find);
  }

  const px = (step: number) => frame.px(app.clock(run).at(step));
  const [centres, bounds] = [middles(frames).map(px), edges(frames, app.lastStep(run)).map(px)];
  const seen = rowsInView(app, run, frames);
  s.clip(plot, () => {
    let stretch: number[] = [];
    for (const [n, at] of seen.entries()) {
      const ends = n === seen.length - 1 || !filled(all[seen[n + 1]]);
      const apart = !stretch.length || centres[at] - centres[stretch[stretch.length - 1]] >= 2;
      if (filled(all[at]) && (apart || ends)) stretch.push(at);
      if (!ends || !stretch.length) continue;
      const xs = [bounds[stretch[0]], ...stretch.map((i) => centres[i]), bounds[at + 1]];
      const tops = [stretch[0], ...stretch, at].map((i) => totals(all[i]));
      stack(s, frame, xs, tops, colours);
      stretch = [];
    }
    let marked = -Infinity;
    for (const at of seen) {
      if (!all[at].spoiled || !filled(all[at]) || centres[at] - marked < 9) continue;
      marked = centres[at];
      cross(s, marked, plot.y + 4);
    }
  });

  const last = seen.findLast((at) => filled(all[at]));
  if (last !== undefined) {
    const [tops, selected] = [totals(all[last]), isSelected(app, run)];
    const wanted = names.map((_, i) => plot.y + (plot.h * (tops[i] + tops[i + 1])) / 2);
    const priority = names.map((name, i) => all[last].shares[i] + Number(selected(name)));
    const x = Math.min(plot.x + plot.w, bounds[frames.length]);
    placeLabels(wanted, priority, plot.y + 4, plot.y + plot.h - 4, 13).forEach((y, i) => {
      if (Number.isNaN(y)) return;
      s.ctx.beginPath();
      s.ctx.moveTo(x, wanted[i]);
      s.ctx.lineTo(x + 8, y);
      Object.assign(s.ctx, { strokeStyle: colours[i], lineWidth: 1.5 });
      s.ctx.stroke();
      const style = selected(names[i]) ? { bold: true, colour: theme.ink } : {};
      s.text(names[i], x + 11, y, { ...style, most: right - 5 });
    });
  }

  const under = (x: number, y: number) => {
    const at = find(x);
    const layer = at < 0 ? -1 : totals(all[at]).findIndex((top) => top > (y - plot.y) / plot.h) - 1;
    return [at, layer];
  };
  s.regions.push({
    box: plot,
    time: frame.x,
    hover(x, y): Reading | null {
      const [at, layer] = under(x, y);
      if (at < 0) return null;
      const note = all[at].spoiled ? "Some values are NaN or ∞, and are left out." : undefined;
      if (layer < 0) return { title: when(frames[at]), lines: [], note: note ?? "All are zero." };
      const of = mode === "update" ? "update" : "gradient";
      const share = bands(frames[at], schema, mode === "update" ? mode : "share").shares[layer];
      const lines: Reading["lines"] = [[`share of ${of} norm²`, percent(share), colours[layer]]];
      if (mode === "log") lines.push(["height of band", percent(all[at].shares[layer])]);
      return { title: `${names[layer]} · ${when(frames[at])}`, lines, note };
    },
    click(x, y) {
      app.seek(frame.vx(x));
      app.layer.value = names[under(x, y)[1]] ?? app.layer.value;
    },
  });
  s.tabulate(["run", "layer", "step", mode], () =>
    names.flatMap((name, i) =>
      frames.map((row, at) => [run.name, name, row.step, all[at].shares[i]]),
    ),
  );
}

export const contributions: Panel = {
  name: "contributions",
  title: "Contributions",
  help: "One band for each layer with weights, first at the top: a band that thins is a layer that gets little of the gradient, and the log mode keeps tiny layers visible, so hover for the true share.",
  mount(card, app) {
    const mode = card.select("Mode", card.setting("mode", "log"), [
      ["log", "log gradient"],
      ["share", "gradient share"],
      ["update", "update share"],
    ]);
    card.draw((s) => {
      if (noFrames(s)) return;
      const kind = mode() === "update" ? "update" : "gradient";
      const able = app.runs.filter((run) => run.schema.groups(kind).length);
      if (!able.length) return s.message(notRecorded(kind));
      const all = able.flatMap((run) => run.frames.map((row) => bands(row, run.schema, mode())));
      const keys: Key[] = [];
      if (all.some((b) => b.spoiled)) keys.push({ label: "NaN/∞", special: NON_FINITE });
      if (all.some((b) => !b.spoiled && !filled(b))) keys.push({ label: "zero", special: ZERO });
      const caption =
        mode() === "log"
          ? "log of mean |gradient|, not a true share"
          : `share of squared ${kind} norm`;
      const used = s.text(caption, s.box.x, s.box.y + 7, { most: s.box.w - 64 * keys.length }) + 10;
      legend(s, { ...s.box, x: s.box.x + used, w: s.box.w - used }, keys);
      eachRun(s, { ...s.box, y: s.box.y + 16, h: s.box.h - 16 }, (run, box) => {
        if (!able.includes(run)) s.message(notRecorded(kind), box);
        else if (!noFrames(s, [run], box)) drawRun(s, run, box, mode());
      });
    });
  },
};
