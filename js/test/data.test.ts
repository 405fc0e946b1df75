import assert from "node:assert/strict";
import { test } from "node:test";
import { FORMATS, losses } from "../src/data/formats";
import { type Histogram, LOWEST, PER_OCTAVE, rebin, SIDE } from "../src/data/histogram";
import { smooth } from "../src/data/metrics";
import type { Row, Run } from "../src/data/run";
import { Schema, type SchemaJson } from "../src/data/schema";
import { ABS_MAX, MAX, MIN } from "../src/data/stats";
import { clock, edges, nearest } from "../src/data/time";
import { type Branch, tree } from "../src/data/tree";

const close = (actual: number, expected: number, within = 1e-6) =>
  assert.ok(Math.abs(actual - expected) <= within, `${actual} is not ${expected}`);

function histogramOf(values: number[]): Histogram {
  const counts = new Map<number, number>();
  for (const value of values.toSorted((a, b) => a - b)) {
    const away = Math.floor((Math.log2(Math.abs(value)) - LOWEST) * PER_OCTAVE);
    const bin = value > 0 ? SIDE + away : SIDE - 1 - away;
    counts.set(bin, (counts.get(bin) ?? 0) + 1);
  }
  const stats: number[] = [];
  [stats[MIN], stats[MAX]] = [Math.min(...values), Math.max(...values)];
  stats[ABS_MAX] = Math.max(-stats[MIN], stats[MAX]);
  const bins = Uint16Array.from(counts.keys());
  return { bins, counts: Float32Array.from(counts.values()), total: values.length, stats };
}

test("rebinning keeps a flat distribution flat, up to its true ends", () => {
  const values = Array.from({ length: 6000 }, (_, i) => (i + 0.5) / 1000 - 3);
  const counts = rebin(histogramOf(values), [-4, -3, -1.5, 0, 1.5, 3, 4]);
  for (const [i, count] of [0, 1500, 1500, 1500, 1500, 0].entries()) close(counts[i], count, 2);
});

test("rebinning loses nothing, even of a constant or outside the edges", () => {
  assert.deepEqual([...rebin(histogramOf([2, 2, 2]), [0, 1, 2])], [0, 3]);
  assert.deepEqual([...rebin(histogramOf([-50, 50]), [-1, 0, 1])], [1, 1]);
});

test("float16 loses what rounds to zero or past its largest value", () => {
  const values = [2.9e-8, -3.1e-8, 1, 65504];
  assert.deepEqual(losses(histogramOf(values), FORMATS.float16), {
    under: 0.25,
    subnormal: 0.25,
    over: 0,
  });
  assert.equal(losses(histogramOf([1, -65521]), FORMATS.float16).over, 0.5);
  assert.equal(losses(histogramOf(values), FORMATS.float16, 10).under, 0);
});

function metricOf(values: number[], weights = values.map(() => 1)) {
  const array = Float64Array.from(values);
  return {
    steps: array.map((_, i) => i),
    values: array,
    means: array,
    weights: Float64Array.from(weights),
  };
}

test("smoothing does not lag, and a huge value lifts only its neighbours", () => {
  const values = Array.from({ length: 100 }, (_, i) => (i === 90 ? 1e30 : i));
  const smoothed = smooth(metricOf(values), 5).values;
  close(smoothed[50], 50);
  close(smoothed[85], 85);
  assert.ok(smoothed[86] > 1e20);
});

test("smoothing weighs thinned points, and keeps non-finite ones", () => {
  close(smooth(metricOf([1, 4], [4, 1]), 2).values[1], (0.5 * 4 * 1 + 4) / 3);
  assert.deepEqual([...smooth(metricOf([1, Infinity, 1], [1, 0, 1]), 3).values], [1, Infinity, 1]);
});

const rows = (...spans: number[][]) =>
  spans.map(([firstStep, step, epoch = 0]) => ({ firstStep, step, epoch, time: step })) as Row[];

test("the nearest row is the one whose stretch is drawn there", () => {
  const table = rows([0, 0], [4, 12], [20, 20]);
  assert.deepEqual(edges(table, 25), [-0.5, 2, 16, 25.5]);
  assert.deepEqual(
    [1, 3, 15, 17, 99, null].map((step) => nearest(table, step)),
    [0, 1, 1, 2, 2, 2],
  );
  assert.equal(nearest([], 3), -1);
});

test("epochs carry on across a second fit with longer epochs", () => {
  const ended = rows([9, 9, 0], [19, 19, 1], [119, 119, 0]);
  const { at, step } = clock({ info: { step: 119 }, rows: () => ended } as unknown as Run, "epoch");
  assert.deepEqual([4, 19, 69, 169].map(at), [0.5, 2, 2.5, 3.5]);
  assert.equal(step(2.5), 69);
});

const outline = (branches: Branch[]): unknown[] =>
  branches.map(({ label, children }) => (children.length ? [label, outline(children)] : label));

test("paths nest, and long flat lists gather by block", () => {
  assert.deepEqual(outline(tree(["a/x", "a/y", "b"])), [["a", ["x", "y"]], "b"]);
  const block = ["conv2_block1_1_conv", "conv2_block1_1_bn", "conv2_block1_out"];
  const numbered = Array.from({ length: 30 }, (_, i) => `conv2d_${i}`);
  assert.deepEqual(outline(tree([...block, ...numbered])), [["conv2_block1", block], ...numbered]);
});

function schemaOf(layers: string[], tensors: [string, string, boolean?][] = []): Schema {
  return new Schema({
    layers: layers.map((name) => ({ name })),
    tensors: tensors.map(([layer, name, state]) => ({ kind: "weight", layer, name, state })),
    skipped: {},
  } as SchemaJson);
}

test("a group pools its sublayers, without state and without look-alikes", () => {
  const schema = schemaOf(
    ["a", "a/bn", "ab"],
    [
      ["a/bn", "a/bn/gamma"],
      ["a/bn", "a/bn/mean", true],
      ["ab", "ab/kernel"],
    ],
  );
  assert.deepEqual(schema.select("weight", "a"), [0]);
  assert.deepEqual(schema.select("weight", "a/bn/mean"), [1]);
  assert.deepEqual(schema.select("weight", null), [0, 2]);
});

test("layers match by name, else by position, and never twice", () => {
  const [first, second] = [schemaOf(["x", "y", "z"]), schemaOf(["z", "q"])];
  assert.deepEqual(
    ["x", "y", "z"].map((name) => second.counterpart(name, first)),
    [undefined, "q", "z"],
  );
});
