/** Images, with square pixels and no smoothing. */
import { MISSING, NON_FINITE, paint } from "../../chart/marks";
import type { Box, Surface } from "../../chart/surface";
import { blend, pack } from "../../chart/theme";

export interface Picture {
  /** Height by width by 1, 3 or 4 channels. */
  values: ArrayLike<number>;
  shape: number[];
  black: number;
  white: number;
  /** Where there is no pixel, as in the padding of a smaller image. */
  absent?(index: number): boolean;
}

/** The largest box of an image's proportions in the middle of another. */
export function fitted(box: Box, [height, width]: number[]): Box {
  const zoom = Math.min(box.w / width, box.h / height);
  const [w, h] = [width * zoom, height * zoom].map((side) => Math.max(Math.floor(side), 1));
  return { x: Math.round(box.x + (box.w - w) / 2), y: Math.round(box.y + (box.h - h) / 2), w, h };
}

export function picture(s: Surface, box: Box, p: Picture): void {
  const [height, width, channels] = p.shape;
  const page = pack(s.theme.page);
  const cells = Uint32Array.from({ length: height * width }, (_, i) => {
    if (p.absent?.(i * channels)) return MISSING;
    const levels = [0, 1, 2, 3].map((c) => {
      const value = p.values[i * channels + Math.min(c, channels - 1)];
      return (value - p.black) / (p.white - p.black || 1);
    });
    if (!levels.every(Number.isFinite)) return NON_FINITE;
    const [r, g, b, alpha] = levels.map((level) =>
      Math.round(Math.min(Math.max(level, 0), 1) * 255),
    );
    const pixel = (0xff000000 | (b << 16) | (g << 8) | r) >>> 0;
    return channels === 4 ? blend(page, pixel, alpha / 255) : pixel;
  });
  paint(s, box, cells, height);
  s.outline(box, s.theme.rule);
}

/** One pixel's channels. */
export const channelsAt = (p: Picture, column: number, row: number): number[] =>
  Array.from(
    { length: p.shape[2] },
    (_, c) => p.values[(row * p.shape[1] + column) * p.shape[2] + c],
  );
