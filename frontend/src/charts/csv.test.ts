import { expect, test } from "vitest";
import { toCsv } from "./csv";
import type { Drawing, Trace } from "./figure";

const layout = { xaxis: { title: { text: "step" } }, margin: { l: 0, r: 0, t: 0, b: 0 } };
const csvOf = (...data: Trace[]) =>
  toCsv({ data, layout } satisfies Drawing)
    .split("\n")
    .slice(1, -1);

test("a map gives its values, not their logarithms, and no row where nothing was measured", () => {
  const cells = { type: "heatmap" as const, name: "g", x: [1, 2, 3, 4], y: ["h.0"] };
  expect(
    csvOf(
      { ...cells, meta: { role: "map", log: true }, z: [[2, -46, null, null]] },
      { ...cells, meta: { role: "broken" }, z: [[null, null, null, 1]] },
    ),
  ).toEqual(["g,1,h.0,100", "g,2,h.0,0", "g,4,h.0,nan"]);
});

test.each([
  ["=1+1", "'=1+1"],
  ["@sum", "'@sum"],
  ['a,"b"', '"a,""b"""'],
  ["&lt;b&gt;&amp;lt;", "<b>&lt;"],
])("the name %s stays text", (name, cell) => {
  const line: Trace = { type: "scatter", name, meta: { role: "line" }, x: [1], y: [-2] };
  expect(csvOf(line)).toEqual([`${cell},1,-2`]);
});
