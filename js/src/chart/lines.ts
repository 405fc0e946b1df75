/** Lines and bands, and the line chart over time that most panels are. */
import { bisectCenter, bisectLeft, bisectRight } from "d3-array";
import type { Run } from "../data/run";
import { type AxesOptions, type Frame, timeAxes } from "./axes";
import { type Cell, number, whole } from "./format";
import { type Key, legend } from "./legend";
import { cross, ring } from "./marks";
import { extent, fit, type Scale } from "./scale";
import { type Box, inset, type Reading, type Surface } from "./surface";

type Values = ArrayLike<number>;

export interface Stroke {
  colour: string;
  width?: number;
  dash?: number[];
  alpha?: number;
  dots?: boolean;
}

/**
 * A line through points given in pixels along x and in values along y. NaN is skipped; a
 * non-finite value is a cross at the top, and zero on a log axis a ring at the bottom.
 */
export function line(s: Surface, frame: Frame, xs: Values, ys: Values, stroke: Stroke): void {
  const { ctx } = s;
  const { box } = frame;
  const dots: number[] = [];
  const marks: [x: number, spoiled: boolean][] = [];
  const crowded = xs.length > box.w * 1.5;
  let [length, pixel, top, bottom, lastX, lastY] = [0, Number.NaN, 0, 0, 0, 0];
  // Points that share a pixel become one stroke from their lowest to their highest.
  const flush = () => {
    if (top === bottom) return;
    ctx.lineTo(lastX, lastY - top < bottom - lastY ? bottom : top);
    ctx.lineTo(lastX, lastY - top < bottom - lastY ? top : bottom);
    top = bottom;
  };
  const lift = () => {
    flush();
    if (length === 1 && !stroke.dots) dots.push(lastX, lastY);
    [length, pixel] = [0, Number.NaN];
  };
  ctx.beginPath();
  for (let i = 0; i < xs.length; i++) {
    const value = ys[i];
    if (Number.isNaN(value)) continue;
    if (!Number.isFinite(value) || (frame.y.log && value <= 0)) {
      lift();
      const last = marks[marks.length - 1];
      if (!last || xs[i] - last[0] > 9) marks.push([xs[i], !Number.isFinite(value)]);
      continue;
    }
    const y = Math.min(Math.max(frame.py(value), -1e4), 1e4);
    if (crowded && Math.floor(xs[i]) === pixel) {
      top = Math.min(top, y);
      bottom = Math.max(bottom, y);
    } else {
      flush();
      if (length) ctx.lineTo(xs[i], y);
      else ctx.moveTo(xs[i], y);
      pixel = Math.floor(xs[i]);
      top = bottom = y;
      length++;
    }
    lastX = xs[i];
    lastY = y;
    if (stroke.dots) dots.push(lastX, lastY);
  }
  lift();
  ctx.strokeStyle = stroke.colour;
  ctx.lineWidth = stroke.width ?? 1.5;
  ctx.lineJoin = "bevel";
  ctx.globalAlpha = stroke.alpha ?? 1;
  ctx.setLineDash(stroke.dash ?? []);
  ctx.stroke();
  ctx.setLineDash([]);
  for (let i = 0; i < dots.length; i += 2) ring(s, dots[i], dots[i + 1], stroke.colour, true);
  ctx.globalAlpha = 1;
  for (const [x, spoiled] of marks) {
    if (!frame.firstMarkAt(x, spoiled)) continue;
    if (spoiled) cross(s, x, box.y + 3);
    else ring(s, x, box.y + box.h - 3, stroke.colour);
  }
}

export interface Band {
  label: string;
  lows: Values;
  highs: Values;
  alpha: number;
}

/** The area between two lines. What falls below a log axis is drawn down to its foot. */
export function band(s: Surface, frame: Frame, xs: Values, b: Band, colour: string): void {
  const { ctx } = s;
  const { y: top, h } = frame.box;
  const py = (v: number) =>
    frame.y.log && v <= 0 ? top + h : Math.min(Math.max(frame.py(v), top), top + h);
  ctx.beginPath();
  let stretch: number[] = [];
  for (let i = 0; i <= xs.length; i++) {
    if (i < xs.length && Number.isNaN(b.highs[i])) continue;
    if (i < xs.length && Number.isFinite(b.lows[i] + b.highs[i])) {
      stretch.push(i);
      continue;
    }
    const [first] = stretch;
    if (stretch.length === 1) {
      ctx.rect(xs[first] - 3, py(b.highs[first]), 6, py(b.lows[first]) - py(b.highs[first]));
    } else if (stretch.length) {
      ctx.moveTo(xs[first], py(b.highs[first]));
      for (const at of stretch) ctx.lineTo(xs[at], py(b.highs[at]));
      for (const at of stretch.reverse()) ctx.lineTo(xs[at], py(b.lows[at]));
    }
    stretch = [];
  }
  Object.assign(ctx, { fillStyle: colour, globalAlpha: b.alpha });
  ctx.fill();
  ctx.globalAlpha = 1;
}

export interface Series extends Stroke {
  label: string;
  run: Run;
  steps: Values;
  values: Values;
  bands?: Band[];
  /** Left out of the legend. */
  unlisted?: boolean;
  /** Left out of the read-out and the download too. */
  decoration?: boolean;
  /** The layer that a click on it selects. */
  layer?: string;
}

export interface LineChart extends AxesOptions {
  series: Series[];
  log?: boolean;
  /** By default the axis fits what is in view. */
  y?: Scale;
  format?(value: number): string;
  /** In place of one key for each series. */
  keys?: Key[];
}

function slice(values: Values, [from, to]: number[]): Values {
  return (values as Float64Array).slice(from, to);
}

/** The indices in view, with `spare` more on each side. */
function inView(s: Surface, { run, steps }: Series, spare: number): number[] {
  const [from, to] = s.app.window.map(s.app.clock(run).step);
  return [Math.max(bisectLeft(steps, from) - spare, 0), bisectRight(steps, to) + spare];
}

/** A y axis for what some series have in view. On a log axis, lower bands may run off it. */
export function fitSeries(s: Surface, series: Series[], log: boolean): Scale {
  const arrays = series.flatMap((each) => {
    const tight = inView(s, each, 0);
    const view = tight[1] - tight[0] > 1 ? tight : inView(s, each, 1);
    const bounds = (each.bands ?? []).flatMap((b) => (log ? [b.highs] : [b.lows, b.highs]));
    return [each.values, ...bounds].map((values) => slice(values, view));
  });
  const range = extent(arrays);
  if (log && series.some((each) => each.bands)) range.least /= 5;
  return fit(range, log);
}

export function lineChart(s: Surface, box: Box, chart: LineChart): Frame {
  const { series, format = number } = chart;
  const y = chart.y ?? fitSeries(s, series, chart.log ?? false);
  const keys = [...(chart.keys ?? series.filter((each) => !each.unlisted && !each.decoration))];
  if (keys.length) {
    const holds = (value: number) =>
      series.some((each) => (each.values as number[]).includes(value));
    if (holds(Infinity)) keys.push({ label: "NaN/∞", shape: "cross" });
    if (y.log && holds(0)) keys.push({ label: "zero", shape: "ring" });
  }
  const blank = series.every(({ values }) => (values as number[]).every(Number.isNaN));
  const frame = timeAxes(s, legend(s, box, keys), blank ? { ...y, ticks: () => [] } : y, chart);
  if (blank) s.message("not measured", frame.box);
  s.clip(inset(frame.box, -4), () => {
    for (const each of series) {
      const view = inView(s, each, 1);
      const { at } = s.app.clock(each.run);
      const xs = slice(each.steps, view) as number[];
      for (let i = 0; i < xs.length; i++) xs[i] = frame.px(at(xs[i]));
      for (const b of each.bands ?? []) {
        const part = { ...b, lows: slice(b.lows, view), highs: slice(b.highs, view) };
        band(s, frame, xs, part, each.colour);
      }
      line(s, frame, xs, slice(each.values, view), each);
    }
  });

  const told = series.filter((each) => !each.decoration && each.steps.length);
  const near = (px: number, py: number) => {
    const points = told.map((each) => {
      const i = bisectCenter(each.steps, s.app.clock(each.run).step(frame.vx(px)));
      const value = each.values[i];
      const drawnAt = Math.min(Math.max(frame.py(value), frame.box.y), frame.box.y + frame.box.h);
      return { each, i, value, away: Math.abs(drawnAt - py) };
    });
    return points.filter(({ value }) => !Number.isNaN(value));
  };
  s.regions.push({
    box: frame.box,
    time: frame.x,
    hover(px, py): Reading | null {
      let points = near(px, py);
      if (points.length > 6) points = points.sort((a, b) => a.away - b.away).slice(0, 4);
      if (!points.length) return null;
      const step = points[0].each.steps[points[0].i];
      const lines = points.flatMap(({ each, i, value }): Reading["lines"] => {
        const other = each.steps[i] === step ? "" : ` (step ${whole(each.steps[i])})`;
        const bands = (each.bands ?? []).filter((b) => Number.isFinite(b.highs[i]));
        return [
          [each.label + other, format(value), each.colour],
          ...bands.map((b): [string, string] => [
            b.label,
            `${format(b.lows[i])} to ${format(b.highs[i])}`,
          ]),
        ];
      });
      return { title: `step ${whole(step)}`, lines };
    },
    click(px, py) {
      s.app.seek(frame.vx(px));
      const [closest] = near(px, py).sort((a, b) => a.away - b.away);
      if (closest?.each.layer && closest.away < 8) s.app.layer.value = closest.each.layer;
    },
  });
  s.tabulate(["run", "series", "step", "value"], function* (): Generator<Cell[]> {
    for (const { run, label, steps, values, bands = [] } of told) {
      const all: [string, Values][] = [[label, values]];
      for (const b of bands) all.push([`${label}: ${b.label}, low`, b.lows]);
      for (const b of bands) all.push([`${label}: ${b.label}, high`, b.highs]);
      for (const [name, each] of all) {
        for (let i = 0; i < steps.length; i++) yield [run.name, name, steps[i], each[i]];
      }
    }
  });
  return frame;
}
