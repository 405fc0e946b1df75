/** Steps as epochs or seconds, and which row stands for a step. */
import { bisectLeft, bisectRight } from "d3-array";
import type { Row, Run } from "./run";

/** A rising map between a run's steps and the units of the time axis. */
export interface Clock {
  at(step: number): number;
  step(at: number): number;
}

const STEPS: Clock = { at: (step) => step, step: (at) => at };

/** Straight lines through rising knots, carried on past both ends. */
function through(from: number[], to: number[]): (value: number) => number {
  return (value) => {
    const i = Math.min(Math.max(bisectRight(from, value), 1), from.length - 1);
    return to[i - 1] + ((value - from[i - 1]) * (to[i] - to[i - 1])) / (from[i] - from[i - 1]);
  };
}

export function clock(run: Run, axis: string): Clock {
  if (axis !== "epoch" && axis !== "time") return STEPS;
  const { step, elapsed, steps_per_epoch } = run.info;
  const epochs = run.rows("epochs");
  const knots: [step: number, at: number][] = [];
  if (axis === "time") {
    for (const row of [...run.frames, ...epochs]) knots.push([row.step, row.time]);
    knots.push([step, elapsed]);
    knots.sort((a, b) => a[0] - b[0]);
  } else {
    // A second `fit` counts its epochs from 0 again; the axis carries on.
    let [done, before] = [0, -1];
    for (const row of epochs) {
      done += Math.max(row.epoch - before, 1);
      before = row.epoch;
      knots.push([row.step, done]);
    }
    if (!knots.length) knots.push([(steps_per_epoch ?? Math.max(step + 1, 1)) - 1, 1]);
  }
  const [steps, ats] = [[-1], [0]];
  for (const [each, at] of knots) {
    if (each <= steps[steps.length - 1] || at <= ats[ats.length - 1]) continue;
    steps.push(each);
    ats.push(at);
  }
  return steps.length < 2 ? STEPS : { at: through(steps, ats), step: through(ats, steps) };
}

/** Where each row's stretch begins and ends, halfway to its neighbours: one more than rows. */
export function edges(rows: Row[], end: number): number[] {
  const out = rows.map((row, i) => (i ? (rows[i - 1].step + row.firstStep) / 2 : row.firstStep));
  out[0] -= 0.5;
  out.push(Math.max(end, rows[rows.length - 1].step) + 0.5);
  return out;
}

/** The index of the row nearest to a step; the newest for null, and -1 with no rows. */
export function nearest(rows: Row[], step: number | null): number {
  if (step === null || !rows.length) return rows.length - 1;
  const after = bisectLeft(
    rows.map((row) => row.step),
    step,
  );
  if (after === 0 || after === rows.length) return Math.min(after, rows.length - 1);
  return step - rows[after - 1].step < rows[after].firstStep - step ? after - 1 : after;
}

/** A merged row is drawn at the middle of its stretch. */
export const middles = (rows: Row[]): number[] => rows.map((row) => (row.firstStep + row.step) / 2);
