/** Histograms as bars, and charts that repeat: one for each run, or one for each layer. */
import type { Run } from "../data/run";
import type { Frame } from "./axes";
import { type Box, columns, inset, type Surface } from "./surface";
import { nth } from "./theme";

/** Bars of equal width across a frame. `sideways`, they grow rightwards and stack upwards. */
export function bars(
  s: Surface,
  frame: Frame,
  values: ArrayLike<number>,
  colour: string,
  sideways = false,
): void {
  const { x, y, w, h } = frame.box;
  const pitch = (sideways ? h : w) / values.length;
  const gap = pitch >= 5 ? 1 : 0;
  s.ctx.beginPath();
  for (let i = 0; i < values.length; i++) {
    if (!(values[i] > 0)) continue;
    const share = Math.min((sideways ? frame.x : frame.y).to(values[i]), 1);
    // However few it counts, a bar is never invisible.
    const length = Math.max(share * (sideways ? w : h), 1);
    const [from, to] = [Math.round(i * pitch), Math.round((i + 1) * pitch) - gap];
    if (sideways) s.ctx.rect(x, y + h - to, length, to - from);
    else s.ctx.rect(x + from, y + h - length, to - from, length);
  }
  s.ctx.fillStyle = colour;
  s.ctx.fill();
}

/** Draw once for each run, side by side and under its name when there are several. */
export function eachRun(s: Surface, box: Box, draw: (run: Run, box: Box) => void): void {
  const { runs, comparing } = s.app;
  const boxes = columns(
    box,
    runs.map(() => 1),
  );
  for (const run of runs) {
    const own = boxes[run.index];
    if (comparing) {
      s.fill({ x: own.x, y: own.y + 3, w: 3, h: 10 }, nth(s.theme, run.index));
      s.text(run.name, own.x + 8, own.y + 8, { colour: s.theme.ink, bold: true, most: own.w - 8 });
    }
    draw(run, comparing ? inset(own, 16, 0, 0, 0) : own);
  }
}

/** A scrolling grid of small charts. Only those in view are drawn. */
export function grid(
  s: Surface,
  box: Box,
  count: number,
  least: { w: number; h: number },
  draw: (index: number, box: Box) => void,
): void {
  const fitting = Math.max(Math.floor((box.w + 10) / (least.w + 10)), 1);
  const down = Math.ceil(count / fitting);
  const across = Math.ceil(count / down);
  const pitch = Math.max(Math.floor(box.h / down), least.h);
  const offset = s.scroll(down * pitch + s.box.h - box.h);
  const slots = columns(box, new Array(across).fill(1), 10);
  const last = Math.min(Math.ceil((offset + box.h) / pitch) * across, count);
  for (let index = Math.floor(offset / pitch) * across; index < last; index++) {
    const y = box.y + Math.floor(index / across) * pitch - offset;
    draw(index, { ...slots[index % across], y, h: pitch - 4 });
  }
  // Cells scroll under whatever the caller then draws above the grid.
  s.fill({ x: 0, y: 0, w: s.box.x + s.box.w + 8, h: box.y }, s.theme.page);
}
