/** Scalar metrics, from the points of trainwatch_widgets/run/points.py. */
import type { Row } from "./run";
import { SPOILED } from "./stats";

export interface Metric {
  steps: Float64Array;
  values: Float64Array;
  /** Where a run was thinned, each point's stretch has this mean and stands for `weights` steps. */
  means: Float64Array;
  weights: Float64Array;
}

const joined = new WeakMap<Row[], Map<string, Metric>>();

export function metricNames(rows: Row[]): string[] {
  const names = new Set<string>();
  for (const row of rows) for (const [name] of row.header.arrays) names.add(name);
  return [...names];
}

export function metric(rows: Row[], name: string): Metric {
  const known = joined.get(rows) ?? new Map<string, Metric>();
  joined.set(rows, known);
  let out = known.get(name);
  if (out) return out;
  const length = rows.reduce((sum, row) => sum + row.array(name).length / 5, 0);
  const [steps, values, means, weights] = [0, 1, 2, 3].map(() => new Float64Array(length));
  let at = 0;
  for (const row of rows) {
    const columns = row.array(name);
    const n = columns.length / 5;
    for (let i = 0, step = row.firstStep; i < n; i++, at++) {
      step += columns[i];
      steps[at] = step;
      values[at] = Number.isFinite(columns[n + i]) ? columns[n + i] : SPOILED;
      means[at] = columns[2 * n + i];
      weights[at] = columns[3 * n + i];
    }
  }
  out = { steps, values, means, weights };
  known.set(name, out);
  return out;
}

/** A centred exponential average over about `span` steps each way, so it does not lag. */
export function smooth({ steps, values, means, weights }: Metric, span: number): Float64Array {
  const n = steps.length;
  const [sums, totals, decays] = [0, 1, 2].map(() => new Float64Array(n + 1));
  for (let i = 0, sum = 0, total = 0; i < n; i++) {
    decays[i] = i ? Math.exp((steps[i - 1] - steps[i]) / span) : 0;
    sum = sum * decays[i] + (weights[i] > 0 ? means[i] * weights[i] : 0);
    total = total * decays[i] + weights[i];
    sums[i] = sum;
    totals[i] = total;
  }
  const out = new Float64Array(n);
  for (let i = n - 1, sum = 0, total = 0; i >= 0; i--) {
    out[i] = values[i] === SPOILED ? SPOILED : (sums[i] + sum) / (totals[i] + total);
    sum = (sum + (weights[i] > 0 ? means[i] * weights[i] : 0)) * decays[i];
    total = (total + weights[i]) * decays[i];
  }
  return out;
}
