/** A tensor's distribution at the cursor, and its history as a density map or as ridges. */
import { computed } from "@preact/signals-core";
import type { App } from "../app";
import { axes, Frame } from "../chart/axes";
import { bars, eachRun } from "../chart/bars";
import { compact, number, percent, when, whole, words } from "../chart/format";
import { cellAt, timeMap } from "../chart/heatmap";
import { EMPTY, MISSING, NON_FINITE } from "../chart/marks";
import { linear, type Scale, symlog } from "../chart/scale";
import { type Box, columns, inset, type Reading, type Surface } from "../chart/surface";
import { rung } from "../chart/theme";
import { type Histogram, histogram, rebin } from "../data/histogram";
import type { Row, Run } from "../data/run";
import { KINDS } from "../data/schema";
import * as stats from "../data/stats";
import type { Panel } from "../shell/card";
import { type Option, select } from "../shell/dom";
import { drawRidges } from "./ridges";
import { noFrames, rowsInView } from "./selection";

const BINS = 60;
const MODEL = "/model";

/** The name whose tensors are pooled in a run: a weight or output if one is selected. */
function nameIn(app: App, run: Run, kind: string): string | undefined {
  const chosen = app.layer.value;
  return chosen !== null && run.schema.row(kind, chosen) !== undefined ? chosen : app.layerIn(run);
}

/** One axis for all the histograms in view: symmetric log where a linear one would hide most. */
function axisFor(all: Histogram[], wanted: string): { scale: Scale; log: boolean } {
  const filled = all.map((h) => h.stats).filter((each) => each[stats.ABS_MAX] > 0);
  if (!filled.length) return { scale: linear(-1, 1), log: false };
  const low = Math.min(...filled.map((each) => each[stats.MIN]));
  const high = Math.max(...filled.map((each) => each[stats.MAX]));
  const sizes = filled
    .map((each) => each[stats.ABS_MEAN] / (1 - each[stats.ZERO_FRACTION] || 1))
    .sort((a, b) => a - b);
  const typical = sizes[Math.floor(sizes.length / 4)];
  const log = wanted === "auto" ? Math.max(-low, high) > 30 * typical : wanted === "symlog";
  const knee = 10 ** Math.floor(Math.log10(typical / 10));
  return { scale: log ? symlog(low, high, knee) : linear(low, high), log };
}

function facts(s: Surface, { stats: of }: Histogram, kind: string): (string | [string, string])[] {
  const out: (string | [string, string])[] = [];
  const spoiled = of[stats.NON_FINITE];
  if (spoiled > 0) out.push([`${compact(spoiled)} NaN/∞`, s.theme.spoiled]);
  if (!(of[stats.COUNT] > 0)) return spoiled > 0 ? out : [stats.whyEmpty(of, kind)];
  if (of[stats.ZERO_FRACTION] > 0) out.push(`${percent(of[stats.ZERO_FRACTION])} zero`);
  for (const name of ["mean", "std", "min", "max"]) {
    out.push(`${name} ${number(of[stats.STATISTICS.indexOf(name)], 2)}`);
  }
  return [...out, `${compact(of[stats.COUNT])} values${of[stats.SAMPLED] ? ", sampled" : ""}`];
}

interface Shown {
  run: Run;
  kind: string;
  all: Histogram[];
  scale: Scale;
  edges: number[];
  counts(at: number): Float64Array;
}

function reading({ run, all, edges, counts, kind }: Shown, at: number, bin: number): Reading {
  const of = all[at].stats;
  const title = when(run.frames[at]);
  const lines: Reading["lines"] = [];
  if (of[stats.COUNT] > 0) {
    const share = percent(counts(at)[bin] / of[stats.COUNT]);
    lines.push([`${number(edges[bin])} to ${number(edges[bin + 1])}`, `≈ ${share}`]);
    lines.push(["exactly zero", percent(of[stats.ZERO_FRACTION])]);
    for (const name of ["mean", "std", "min", "max"]) {
      lines.push([name, number(of[stats.STATISTICS.indexOf(name)], 4)]);
    }
  }
  if (of[stats.NON_FINITE] > 0) lines.push(["NaN or ∞", whole(of[stats.NON_FINITE])]);
  const note = of[stats.SAMPLED] ? "The histogram is from a sample." : undefined;
  return { title, lines, note: lines.length ? note : stats.whyEmpty(of, kind) };
}

/** A column of the density map: 0 to 1, with a cap of non-finite cells if there are any such. */
function density({ stats: of, total }: Histogram, counts: Float64Array, edges: number[]) {
  const spoiled = of[stats.NON_FINITE] > 0;
  if (!(of[stats.COUNT] > 0)) return counts.map(() => (spoiled ? Infinity : Number.NaN));
  const peak = Math.max(...counts) || 1;
  const out = counts.map((count) => Math.sqrt(count / peak));
  if (!total) out[Math.max(edges.findIndex((edge) => edge > 0) - 1, 0)] = 1;
  return (spoiled ? out.fill(Infinity, -4) : out).reverse();
}

function drawDensity(s: Surface, box: Box, shown: Shown, key: string): Frame {
  const { run, all, edges, counts, scale } = shown;
  const ramp = s.theme.ramps.density;
  return timeMap(s, box, {
    run,
    rows: run.frames,
    y: scale,
    right: 0,
    count: BINS,
    columns: run.frames.map((row, at) =>
      row.memo("density", key, () => density(all[at], counts(at), edges)),
    ),
    colour: (v) => (v > 1 ? NON_FINITE : v > 0 ? ramp[rung(v)] : v === 0 ? EMPTY : MISSING),
    hover: (at, cell) => reading(shown, at, BINS - 1 - cell),
  });
}

/** The histogram at the cursor: upright with its own axes, or on its side against the map's. */
function drawCurrent(s: Surface, box: Box, shown: Shown, at: number, sideways: boolean): void {
  const { all, scale } = shown;
  const total = all[at].stats[stats.COUNT];
  const shares = shown.counts(at).map((count) => count / total);
  const peak = linear(0, Math.max(...shares) * 1.04 || 1, (share) => `${number(share * 100)}%`);
  const frame = sideways ? new Frame(box, peak, scale) : axes(s, box, scale, peak);
  bars(s, frame, shares, s.theme.accent, sideways);
  if (!all[at].total && !sideways) {
    s.message(total > 0 ? "Every value is zero." : stats.whyEmpty(all[at].stats, shown.kind), box);
  }
  s.regions.push({
    box: frame.box,
    hover(x, y) {
      const [column, row] = cellAt(frame.box, BINS, BINS, x, y);
      return reading(shown, at, sideways ? BINS - 1 - row : column);
    },
  });
}

export const histograms: Panel = {
  name: "histograms",
  title: "Histogram",
  help: "The map shows where the non-zero values lay over time, stronger where they were denser, and the bars show them at the cursor; zeros, NaN and infinity are counted underneath.",
  mount(card, app) {
    // "Whole model" holds until another layer is selected.
    const modelFor = card.setting<string | null>("model", null);
    const wholeModel = () => modelFor.value === (app.layer.value ?? "");
    const tensorsOf = (run: Run, kind: string): number[] => {
      const name = wholeModel() || kind === "input" ? null : nameIn(app, run, kind);
      return name === undefined ? [] : run.schema.select(kind, name);
    };
    const kinds = computed(() =>
      [...KINDS, "input"].filter((kind) => app.runs.some((run) => tensorsOf(run, kind).length)),
    );
    const wanted = card.setting("kind", "activation");
    const ofWeight = () => app.run.schema.row("weight", app.layer.value ?? "") !== undefined;
    const kind = card.select("Kind", wanted, () =>
      kinds.value
        .filter(
          (each) => !ofWeight() || app.run.schema.row(each, app.layer.value ?? "") !== undefined,
        )
        .map((each): Option => [each, words(each)]),
    );
    const picked = computed(() => app.runs.map((run) => tensorsOf(run, kind())));
    const choices = (): Option[] => {
      if (kind() === "input" || !app.selected) return [];
      const own = app.run.schema.tensors.filter(
        (t) => t.kind === kind() && t.layer === app.selected,
      );
      const parts = own.filter(({ name }) => name !== app.selected);
      const named = parts.map(({ name }): Option => [name, name.slice(app.selected.length + 1)]);
      return [[app.selected, "layer"], ...named, [MODEL, "whole model"]];
    };
    const current = () => (wholeModel() ? MODEL : (nameIn(app, app.run, kind()) ?? app.selected));
    const choose = (name: string) => {
      if (name !== MODEL) app.layer.value = name;
      modelFor.value = name === MODEL ? (app.layer.value ?? "") : null;
    };
    card.control(select(card.scope, "Tensor", choices, current, choose));
    const axis = card.select("Axis", card.setting("scale", "auto"), [
      ["auto", "auto"],
      ["linear", "linear"],
      ["symlog", "symlog"],
    ]);
    const history = card.select("History", card.setting("history", "density"), [
      ["density", "map"],
      ["ridgeline", "ridges"],
    ]);
    card.subject(() => (kind() === "input" || wholeModel() ? "model" : current()));

    card.draw((s) => {
      if (noFrames(s)) return;
      if (!kinds.value.length) return s.message(`Nothing was recorded for ${app.selected}.`);
      const keys = picked.value.map((tensors) => tensors.join());
      const found = app.runs.map(({ frames, index }) =>
        frames.map((row) =>
          row.memo("histogram", keys[index], () => histogram(row, picked.value[index])),
        ),
      );
      const seen = app.runs.flatMap((run) =>
        rowsInView(app, run, run.frames).map((at) => found[run.index][at]),
      );
      const { scale, log } = axisFor(seen, axis());
      const edges = Array.from({ length: BINS + 1 }, (_, i) => scale.from(i / BINS));
      eachRun(s, s.box, (run, outer) => {
        if (noFrames(s, [run], outer)) return;
        if (!keys[run.index]) return s.message(`This run has no such ${words(kind())}.`, outer);
        const [all, at] = [found[run.index], app.indexAt(run.frames, run)];
        const key = `${keys[run.index]} ${edges[0]} ${edges[1]} ${edges[BINS]}`;
        const counts = (i: number) => run.frames[i].memo("counts", key, () => rebin(all[i], edges));
        const shown = { run, kind: kind(), all, scale, edges, counts };
        const box = s.footer(outer, [
          ...facts(s, all[at], kind()),
          ...(log ? ["symlog axis"] : []),
        ]);
        const wide = box.w > 460;
        const [left, right] = columns(box, wide ? [3, 2] : [5, 1], wide ? 14 : 2);
        if (run.frames.length === 1) {
          drawCurrent(s, box, shown, at, false);
        } else if (history() === "ridgeline") {
          const spoiled = (i: number) => all[i].stats[stats.NON_FINITE] > 0;
          drawRidges(s, wide ? left : box, run, scale, counts, spoiled, (i, bin) =>
            reading(shown, i, bin),
          );
          if (wide) drawCurrent(s, right, shown, at, false);
        } else {
          drawDensity(s, left, shown, key);
          drawCurrent(s, wide ? right : inset(right, 5, 0, 17, 0), shown, at, !wide);
        }
        s.tabulate(["run", "step", "from", "to", "count"], () =>
          run.frames.flatMap((row: Row, i) =>
            Array.from(counts(i), (n, bin) => [run.name, row.step, edges[bin], edges[bin + 1], n]),
          ),
        );
      });
    });
  },
};
