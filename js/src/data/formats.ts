/** Narrow number formats, and how much of a tensor each would lose. */
import { type Histogram, shareUnder } from "./histogram";
import { ABS_MAX } from "./stats";

/** Powers of two. Rounding to nearest gives zero up to `vanishes`, and overflows from `overflows`. */
export interface Format {
  label: string;
  vanishes: number;
  normal: number;
  overflows: number;
}

export const FORMATS: Record<string, Format> = {
  float16: { label: "float16", vanishes: -25, normal: -14, overflows: Math.log2(65520) },
  bfloat16: { label: "bfloat16", vanishes: -134, normal: -126, overflows: 127.997 },
  float8_e4m3: { label: "float8 e4m3", vanishes: -10, normal: -6, overflows: Math.log2(464) },
  float8_e5m2: { label: "float8 e5m2", vanishes: -17, normal: -14, overflows: Math.log2(61440) },
};

/** Shares of the non-zero, finite values, after multiplying them by 2 ** shift. */
export function losses(h: Histogram, format: Format, shift = 0) {
  if (!h.total) return { under: Number.NaN, subnormal: Number.NaN, over: Number.NaN };
  const under = shareUnder(h, format.vanishes - shift);
  // The limit lies inside a bin, so the exact maximum decides whether anything passes it.
  const passes = Math.log2(h.stats[ABS_MAX]) + shift >= format.overflows;
  const over = passes ? Math.max(1 - shareUnder(h, format.overflows - shift), 1 / h.total) : 0;
  return { under, subnormal: shareUnder(h, format.normal - shift) - under, over };
}
