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

const REACH = 4;

/**
 * A centred average that fades out `reach` steps away, so it neither lags nor lets one huge value
 * lift the whole curve. `geometric` suits a log axis. Non-finite points are kept as they are.
 */
export function smooth(
  of: Metric,
  reach: number,
  geometric = false,
): Pick<Metric, "steps" | "values"> {
  const width = Math.max(Math.floor(reach / REACH), 1);
  const stretches: { key: number; step: number; sum: number; weight: number; spoiled: boolean }[] =
    [];
  for (let i = 0; i < of.steps.length; i++) {
    const key = Math.floor(of.steps[i] / width);
    if (stretches[stretches.length - 1]?.key !== key) {
      stretches.push({ key, step: of.steps[i], sum: 0, weight: 0, spoiled: false });
    }
    const stretch = stretches[stretches.length - 1];
    if (of.steps[i] <= (key + 0.5) * width) stretch.step = of.steps[i];
    if (of.values[i] === SPOILED) stretch.spoiled = true;
    else if (!geometric || of.means[i] > 0) {
      stretch.sum += of.weights[i] * (geometric ? Math.log(of.means[i]) : of.means[i]);
      stretch.weight += of.weights[i];
    }
  }
  const values = Float64Array.from(stretches, (centre, i) => {
    if (centre.spoiled) return SPOILED;
    let [sum, weight] = [0, 0];
    for (let j = Math.max(i - 2 * REACH, 0); j < stretches.length && j <= i + 2 * REACH; j++) {
      const nearness = Math.max(1 - (Math.abs(stretches[j].key - centre.key) * width) / reach, 0);
      sum += nearness * stretches[j].sum;
      weight += nearness * stretches[j].weight;
    }
    return geometric ? Math.exp(sum / weight) : sum / weight;
  });
  return { steps: Float64Array.from(stretches, (stretch) => stretch.step), values };
}
