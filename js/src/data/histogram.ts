/** Histograms in the fixed bins of trainwatch_widgets/run/bins.py, and their rebinning. */
import { bisectLeft } from "d3-array";
import { COUNTS } from "../wire/codec";
import type { Row } from "./run";
import { MAX, MIN, pool, type Stats } from "./stats";

export const PER_OCTAVE = 4;
export const LOWEST = -150;
export const SIDE = PER_OCTAVE * (128 - LOWEST);
const BINS = 2 * SIDE;

const EDGES = Float64Array.from({ length: BINS + 1 }, (_, i) => {
  return Math.sign(i - SIDE) * 2 ** (LOWEST + Math.abs(i - SIDE) / PER_OCTAVE);
});
const scratch = new Float64Array(BINS);

/** The occupied bins in rising order. Zeros and non-finite values are in `stats` alone. */
export interface Histogram {
  bins: Uint16Array;
  counts: Float32Array;
  total: number;
  stats: Stats;
}

export function histogram(row: Row, tensors: number[]): Histogram {
  const first = row.array("hist_first");
  const lengths = row.array("hist_lengths");
  const peaks = row.array("hist_peaks");

  const starts = row.memo("histogram starts", null, () => {
    const sums = new Uint32Array(lengths.length + 1);
    for (let i = 0; i < lengths.length; i++) sums[i + 1] = sums[i] + lengths[i];
    return sums;
  });
  // The stretch of bins in use below zero, and the one above: most of those between are empty.
  const used = [
    [SIDE, 0],
    [BINS, 0],
  ];
  for (const tensor of tensors) {
    for (let side = bisectLeft(first, tensor * BINS); first[side] < (tensor + 1) * BINS; side++) {
      const bin = first[side] - tensor * BINS;
      const codes = row.array("hist_codes", starts[side], starts[side + 1]);
      for (let i = 0; i < lengths[side]; i++) {
        scratch[bin + i] += COUNTS[codes[i]] * peaks[side];
      }
      const stretch = used[bin < SIDE ? 0 : 1];
      stretch[0] = Math.min(stretch[0], bin);
      stretch[1] = Math.max(stretch[1], bin + lengths[side]);
    }
  }
  const occupied: number[] = [];
  for (const [low, high] of used) {
    for (let bin = low; bin < high; bin++) if (scratch[bin]) occupied.push(bin);
  }
  const counts = new Float32Array(occupied.length);
  let total = 0;
  for (let i = 0; i < counts.length; i++) {
    counts[i] = scratch[occupied[i]];
    total += counts[i];
    scratch[occupied[i]] = 0;
  }
  return { bins: new Uint16Array(occupied), counts, total, stats: pool(row, tensors) };
}

/** The counts between rising `edges`. A bin is spread evenly, but never past the min or max. */
export function rebin({ bins, counts, stats }: Histogram, edges: ArrayLike<number>): Float64Array {
  const out = new Float64Array(edges.length - 1);
  const last = out.length - 1;
  let target = 0;
  for (let i = 0; i < bins.length; i++) {
    const low = Math.min(Math.max(EDGES[bins[i]], stats[MIN]), stats[MAX]);
    const high = Math.max(Math.min(EDGES[bins[i] + 1], stats[MAX]), low);
    while (target < last && edges[target + 1] <= low) target++;
    let from = low;
    for (; target < last && edges[target + 1] < high; target++) {
      out[target] += (counts[i] * (edges[target + 1] - from)) / (high - low);
      from = edges[target + 1];
    }
    out[target] += high > low ? (counts[i] * (high - from)) / (high - low) : counts[i];
  }
  return out;
}

/** Log2 of the smaller magnitude that a bin holds. */
export const magnitude = (bin: number): number =>
  LOWEST + (bin < SIDE ? SIDE - 1 - bin : bin - SIDE) / PER_OCTAVE;

/** The share of the non-zero values whose magnitude is under 2 ** log2. */
export function shareUnder({ bins, counts, total }: Histogram, log2: number): number {
  let under = 0;
  for (let i = 0; i < bins.length; i++) {
    const part = (log2 - magnitude(bins[i])) * PER_OCTAVE;
    if (part > 0) under += counts[i] * Math.min(part, 1);
  }
  return total ? Math.min(under / total, 1) : 0;
}
