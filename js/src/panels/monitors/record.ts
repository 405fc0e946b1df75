/** What the panels of records share: the row at the cursor, and arrays as lines over time. */
import type { App } from "../../app";
import { eachRun } from "../../chart/bars";
import { when } from "../../chart/format";
import { type LineChart, lineChart, type Series } from "../../chart/lines";
import type { Box, Surface } from "../../chart/surface";
import { dashes, nth } from "../../chart/theme";
import type { Row, Run } from "../../data/run";
import type { Card } from "../../shell/card";

export const NOT_RECORDED = "This run did not record it.";

export const aboutOf = <T>(run: Run, name: string): T => run.document("records")[name] as T;

export const scalar = (row: Row, array: string): number => row.array(array)[0] ?? Number.NaN;

/** The charts read NaN as "not measured", so a result that is NaN goes to them as infinity. */
export const result = (value: number): number => (Number.isNaN(value) ? Infinity : value);

/** A monitor's name, where the user gave it one or it has a layer in it. */
export const ownName = (name: string, usual: string): string => (name === usual ? "" : name);

export interface Shown<T> {
  run: Run;
  rows: Row[];
  row: Row;
  about: T;
}

/** Draw each run's row at the cursor, side by side, and say which step that is. */
export function atCursor<T>(
  card: Card,
  app: App,
  name: string,
  subject: string,
  draw: (s: Surface, box: Box, shown: Shown<T>) => void,
): void {
  card.subject(() => {
    const row = app.rowAt(app.run.rows(name));
    return [subject, row && when({ ...row, firstStep: row.step })].filter(Boolean).join(" · ");
  });
  card.draw((s) =>
    eachRun(s, s.box, (run, box) => {
      const rows = run.rows(name);
      const [row, about] = [app.rowAt(rows, run), aboutOf<T>(run, name)];
      if (row && about) draw(s, box, { run, rows, row, about });
      else s.message(NOT_RECORDED, box);
    }),
  );
}

export type Line = [label: string, value: (row: Row, run: Run) => number];

/** One series for each line and run. Runs differ in colour and lines in dashes, when comparing. */
export function seriesOf(s: Surface, name: string, lines: Line[]): Series[] {
  const { runs, comparing } = s.app;
  return runs.flatMap((run) => {
    const rows = run.rows(name);
    if (!rows.length) return [];
    return lines.map(([label, value], i) => ({
      run,
      label: comparing ? `${run.name}${lines.length > 1 ? `: ${label}` : ""}` : label,
      steps: rows.map((row) => row.step),
      values: rows.map((row) => value(row, run)),
      colour: nth(s.theme, comparing ? run.index : i),
      dash: dashes(lines.length > 1 ? i : run.index),
      dots: rows.length <= 24,
    }));
  });
}

export function overTime(
  s: Surface,
  box: Box,
  name: string,
  lines: Line[],
  options: Partial<LineChart> = {},
): void {
  lineChart(s, box, { ...options, series: seriesOf(s, name, lines) });
}

/** A line for one of a row's numbers. */
export const lineOf = (label: string, array: string): Line => [
  label,
  (row) => (row.has(array) ? result(scalar(row, array)) : Number.NaN),
];
