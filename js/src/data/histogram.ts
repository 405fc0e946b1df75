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
  let [low, high] = [BINS, 0];
  for (const tensor of tensors) {
    for (let side = bisectLeft(first, tensor * BINS); first[side] < (tensor + 1) * BINS; side++) {
      const bin = first[side] - tensor * BINS;
      const codes = row.array("hist_codes", starts[side], starts[side + 1]);
      for (let i = 0; i < lengths[side]; i++) {
        scratch[bin + i] += COUNTS[codes[i]] * peaks[side];
      }
      low = Math.min(low, bin);
      high = Math.max(high, bin + lengths[side]);
    }
  }
  const occupied: number[] = [];
  for (let bin = low; bin < high; bin++) if (scratch[bin]) occupied.push(bin);
  const counts = new Float32Array(occupied.length);
  let total = 0;
  for (let i = 0; i < counts.length; i++) {
    counts[i] = scratch[occupied[i]];
    total += counts[i];
  }
  scratch.fill(0, low, high);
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

/** Each occupied bin as log2 of its smaller magnitude, with its count. */
export function eachMagnitude(h: Histogram, visit: (log2: number, count: number) => void): void {
  for (let i = 0; i < h.bins.length; i++) {
    const away = h.bins[i] < SIDE ? SIDE - 1 - h.bins[i] : h.bins[i] - SIDE;
    visit(LOWEST + away / PER_OCTAVE, h.counts[i]);
  }
}

/** The share of the non-zero values whose magnitude is under 2 ** log2. */
export function shareUnder(h: Histogram, log2: number): number {
  let under = 0;
  eachMagnitude(h, (start, count) => {
    under += count * Math.min(Math.max((log2 - start) * PER_OCTAVE, 0), 1);
  });
  return h.total ? Math.min(under / h.total, 1) : 0;
}
