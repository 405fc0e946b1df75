/** Unit activity, laid out as in trainwatch_widgets/run/units.py. */
import { type Numbers, SHARES } from "../wire/codec";
import type { Row } from "./run";
import type { Layer, Schema } from "./schema";
import { COLUMNS, COUNT, NON_FINITE } from "./stats";

export const RATES = [
  "samples",
  "observations",
  "activation_rate",
  "dead_rate",
  "spatial_dead_rate",
  "saturated",
  "dormant",
];

/** One output's activity in one row. Maps hold bytes, which `SHARES` turns into shares. */
export class Units {
  constructor(
    private readonly row: Row,
    private readonly tensor: number,
    private readonly index: number,
    readonly count: number,
    readonly height: number,
    readonly width: number,
    private readonly channelsAt: number,
    private readonly spatialAt: number,
  ) {}

  rate(name: string): number {
    return this.row.array("unit_rates")[this.index * RATES.length + RATES.indexOf(name)];
  }

  /** Every value was NaN or infinite. The units count as silent, but did not die. */
  get spoiled(): boolean {
    const stats = this.row.array("stats");
    return stats[this.tensor * COLUMNS + NON_FINITE] > 0 && !stats[this.tensor * COLUMNS + COUNT];
  }

  get channels(): Numbers {
    return this.row.array("unit_channels", this.channelsAt, this.channelsAt + this.count);
  }

  get spatial(): Numbers {
    const end = this.spatialAt + this.height * this.width;
    return this.row.array("unit_spatial", this.spatialAt, end);
  }
}

export function unitsOf(row: Row, tensor: number): Units | undefined {
  const outputs = row.memo("units", null, () => {
    const layout = row.array("unit_layout");
    const found = new Map<number, Units>();
    for (let i = 0, channelsAt = 0, spatialAt = 0; i < layout.length; i += 4) {
      const [count, height, width] = [layout[i + 1], layout[i + 2], layout[i + 3]];
      found.set(
        layout[i],
        new Units(row, layout[i], i / 4, count, height, width, channelsAt, spatialAt),
      );
      channelsAt += count;
      spatialAt += height * width;
    }
    return found;
  });
  return outputs.get(tensor);
}

export interface Summary {
  count: number;
  silent: number;
  min: number;
  mean: number;
  max: number;
  /** The active units, in equal bins of activity. */
  bins: number[];
}

export function summarise(codes: Numbers, bins = 20): Summary {
  const out = { count: 0, silent: 0, min: 1, mean: 0, max: 0, bins: new Array(bins).fill(0) };
  for (const code of codes) {
    const share = SHARES[code];
    if (Number.isNaN(share)) continue;
    out.count++;
    out.mean += share;
    out.min = Math.min(out.min, share);
    out.max = Math.max(out.max, share);
    if (share === 0) out.silent++;
    else out.bins[Math.min(Math.floor(share * bins), bins - 1)]++;
  }
  out.mean /= out.count;
  return out;
}

/** For each channel, the row at which its silence up to row `end` began; -1 if it is active. */
export function silentSince(history: (Units | undefined)[], end: number, count: number): number[] {
  const since: number[] = new Array(count).fill(-1);
  let silent = Array.from({ length: count }, (_, channel) => channel);
  for (let at = end; at >= 0 && silent.length; at--) {
    const codes = history[at]?.channels;
    if (!codes) continue;
    silent = silent.filter((channel) => !(SHARES[codes[channel]] > 0));
    for (const channel of silent) if (codes[channel] === 0) since[channel] = at;
  }
  return since;
}

/** The layers that count towards a model-wide rate, as in `run.model_activity`. */
export function layersFor(schema: Schema, rate: string): Layer[] {
  const smooth = rate === "saturated" || rate === "dormant";
  return schema.layers.filter((layer) => layer.can_go_silent || (smooth && layer.activation));
}

/** The lowest, mean and highest rate among some outputs. */
export function spread(row: Row, tensors: number[], rate: string): [number, number, number] {
  const rates = tensors.map((t) => unitsOf(row, t)?.rate(rate) ?? Number.NaN).filter((r) => r >= 0);
  if (!rates.length) return [Number.NaN, Number.NaN, Number.NaN];
  return [Math.min(...rates), rates.reduce((a, b) => a + b) / rates.length, Math.max(...rates)];
}
