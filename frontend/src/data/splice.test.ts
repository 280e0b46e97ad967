import { expect, test } from "vitest";
import { resumeAt, splice } from "./splice";
import type { Panel } from "./wire";

const range = (first: number, last: number) =>
  Array.from({ length: (last - first) / 4 + 1 }, (_, at) => first + 4 * at);

function line(first: number, last: number, name = "loss") {
  const x = range(first, last);
  return { type: "scatter", name, meta: { role: "line" }, x, y: x.map((step) => 1 / step) };
}

function map(first: number, last: number, zmax = 1) {
  const x = range(first, last);
  const cells = { z: [x], text: [x], zmin: 0, zmax };
  return { type: "heatmap", name: "g", meta: { role: "map" }, x, y: ["a"], ...cells };
}

function panel(data: Record<string, unknown>[], stride = 4): Panel {
  const blank = { notes: [], choices: [], step: null, sheet: null, context: {} };
  return { ...blank, figure: { data, layout: {} }, stride };
}

test.each([line, map])("the old and the new make the whole", (trace) => {
  const old = panel([trace(1, 401)]);
  expect(resumeAt(old)).toBe(401);
  expect(splice(old, panel([trace(401, 501)]), 401)?.figure?.data).toEqual([trace(1, 501)]);
});

test("it asks from the end of the line that ends first, and not at all for a short run", () => {
  expect(resumeAt(panel([line(1, 401), line(3, 103, "evaluation")]))).toBe(101);
  expect(resumeAt(panel([line(1, 41)]))).toBeNull();
});

test.each([
  ["a wider stride", panel([map(401, 501)], 8)],
  ["a new trace", panel([map(401, 501), line(401, 501)])],
  ["a spike beyond the colour scale", panel([map(401, 501, 9)])],
  ["other rows", panel([{ ...map(401, 501), y: ["b"] }])],
])("%s needs the whole again", (_, tail) => {
  expect(splice(panel([map(1, 401)]), tail, 401)).toBeNull();
});
