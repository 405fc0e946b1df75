import assert from "node:assert/strict";
import { test } from "node:test";
import { mistakesOf, mostConfused } from "../src/panels/monitors/confusion";
import { rebin } from "../src/panels/monitors/distribution";
import { tiles } from "../src/panels/monitors/reconstruction";

test("rebinning shares a bin out by its overlap", () => {
  const bins = { counts: [4, 8], low: 1, high: 3 };
  assert.deepEqual([...rebin(bins, -0.5, 3.5, 2)], [2, 10]);
  assert.deepEqual([...rebin(bins, 0, 4, 8)], [0, 0, 2, 2, 4, 4, 0, 0]);
});

test("a matrix and a list give the same mistakes, largest first", () => {
  const row = (name: string, values: number[]) => ({
    has: (asked: string) => asked === name,
    array: (asked: string) => Int32Array.from(asked === name ? values : []),
  });
  const expected = [
    [2, 0, 5],
    [0, 1, 2],
  ];
  assert.deepEqual(mistakesOf(row("matrix", [9, 2, 0, 0, 9, 0, 5, 0, 9]), 3), expected);
  assert.deepEqual(mistakesOf(row("mistakes", [0, 1, 2, 2, 0, 5]), 3), expected);
});

test("the most confused classes are filled up to twelve", () => {
  assert.deepEqual(mostConfused([[70, 30, 1]], 100), [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 30, 70]);
});

test("tiles stay in their box and never overlap", () => {
  for (let count = 1; count <= 32; count++) {
    const all = tiles({ x: 0, y: 0, w: 330, h: 200 }, count, 2);
    for (const [i, a] of all.entries()) {
      assert.ok(a.w > 0 && a.h > 0 && a.x + a.w <= 330 && a.y + a.h <= 200);
      for (const b of all.slice(i + 1)) assert.ok(a.x + a.w <= b.x || a.y + a.h <= b.y);
    }
  }
});
