/** Cells and points. Zero, silent, missing and non-finite each have a pattern or shape. */
import type { Box, Surface } from "./surface";
import { blend, pack, type Theme } from "./theme";

/** Cell values that are patterns. Real colours are opaque, so they are far larger. */
export const [MISSING, EMPTY, ZERO, DEAD, NON_FINITE] = [0, 1, 2, 3, 4] as const;
export type Special = typeof EMPTY | typeof ZERO | typeof DEAD | typeof NON_FINITE | typeof MISSING;
export const SPECIALS = 5;
const TILE = 6;

/** For each special, its ground, its ink and where the ink goes in a tile. */
function patterns(theme: Theme): [number, number, (x: number, y: number) => boolean][] {
  const [page, dead, spoiled, zero] = [theme.page, theme.dead, theme.spoiled, theme.zero].map(pack);
  return [
    [page, blend(page, pack(theme.rule), 0.7), (x, y) => x === y],
    [page, page, () => false],
    [blend(page, zero, 0.55), pack(theme.muted), (x, y) => x % 3 === 1 && y % 3 === 1],
    [dead, blend(dead, 0, 0.3), (x, y) => x + y === TILE - 1],
    [blend(page, spoiled, 0.22), blend(page, spoiled, 0.7), (x, y) => x === y || x + y === TILE],
  ];
}

/** The flat colour of each special, for cells too thin to show a pattern. */
export const grounds = (theme: Theme): number[] => patterns(theme).map(([ground]) => ground);

let image: ImageData | undefined;

/**
 * Fill a box with a grid of cells, given row by row, at the screen's own resolution.
 * `columnAt` gives the column for a pixel's x, or -1 for none; by default they are equally wide.
 */
export function paint(
  s: Surface,
  box: Box,
  cells: Uint32Array,
  rows: number,
  columnAt?: (x: number) => number,
): void {
  const [left, top] = [Math.round(box.x * s.ratio), Math.round(box.y * s.ratio)];
  const width = Math.round((box.x + box.w) * s.ratio) - left;
  const height = Math.round((box.y + box.h) * s.ratio) - top;
  if (!(width > 0 && height > 0 && cells.length)) return;
  if (!image || image.width < width || image.height < height) {
    image = new ImageData(Math.max(width, image?.width ?? 0), Math.max(height, image?.height ?? 0));
  }
  const pixels = new Uint32Array(image.data.buffer);
  const count = cells.length / rows;
  const source = new Int32Array(width);
  for (let x = 0; x < width; x++) {
    source[x] = columnAt ? columnAt((left + x + 0.5) / s.ratio) : ((x + 0.5) * count) / width;
  }
  const zoom = Math.max(Math.round(s.ratio), 1);
  const side = TILE * zoom;
  const tiles = tilesOf(s.theme, zoom);
  const page = pack(s.theme.page);
  for (let y = 0, previous = -1, patterned = false; y < height; y++) {
    const row = Math.floor(((y + 0.5) * rows) / height);
    const at = y * image.width;
    if (row === previous && !patterned) {
      pixels.copyWithin(at, at - image.width, at - image.width + width);
      continue;
    }
    previous = row;
    patterned = false;
    const tileRow = (y % side) * side;
    for (let x = 0; x < width; x++) {
      let pixel = source[x] < 0 ? page : cells[row * count + source[x]];
      if (pixel < SPECIALS) {
        patterned ||= pixel !== EMPTY;
        pixel = tiles[pixel * side * side + tileRow + (x % side)];
      }
      pixels[at + x] = pixel;
    }
  }
  s.ctx.putImageData(image, left, top, 0, 0, width, height);
}

const madeTiles = new Map<string, Uint32Array>();

function tilesOf(theme: Theme, zoom: number): Uint32Array {
  const side = TILE * zoom;
  const tiles =
    madeTiles.get(theme.page + zoom) ??
    Uint32Array.from(
      patterns(theme).flatMap(([ground, ink, inked]) =>
        Array.from({ length: side * side }, (_, i) =>
          inked(Math.floor((i % side) / zoom), Math.floor(i / side / zoom)) ? ink : ground,
        ),
      ),
    );
  madeTiles.set(theme.page + zoom, tiles);
  return tiles;
}

/** The mark of a non-finite point. */
export function cross({ ctx, theme }: Surface, x: number, y: number): void {
  ctx.beginPath();
  for (const side of [-3, 3]) {
    ctx.moveTo(x - 3, y - side);
    ctx.lineTo(x + 3, y + side);
  }
  Object.assign(ctx, { strokeStyle: theme.spoiled, lineWidth: 1.6 });
  ctx.stroke();
}

/** A point; hollow, it is the mark of a zero on a log axis. */
export function ring(
  s: Surface,
  x: number,
  y: number,
  colour: string,
  solid = false,
  r = 2.5,
): void {
  const { ctx } = s;
  ctx.beginPath();
  ctx.arc(x, y, r, 0, 2 * Math.PI);
  ctx.fillStyle = solid ? colour : s.theme.page;
  ctx.fill();
  if (solid) return;
  Object.assign(ctx, { strokeStyle: colour, lineWidth: 1.2 });
  ctx.stroke();
}
