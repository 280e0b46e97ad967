import { expect, test } from "vitest";
import type { Meta, Panel } from "../data/wire";
import { toCsv } from "./csv";

const blank = { notes: [], choices: [], step: null, stride: null, sheet: null, figure: null };
const linesOf = (panel: Partial<Panel>) =>
  toCsv({ ...blank, context: { run: "a" }, ...panel })
    .trim()
    .split("\n");
const csvOf = (...data: { meta: Meta; [attribute: string]: unknown }[]) =>
  linesOf({ figure: { data, layout: {} } });

test("a map gives its values and their own steps, and no row where nothing was measured", () => {
  const cells = { type: "heatmap", x: [2.5, 6.5, 10.5, 14.5], y: ["h.0"], text: [[3, 5, 9, 13]] };
  const fields = { step: "text", layer: "y" };
  expect(
    csvOf(
      {
        ...cells,
        meta: { role: "map", log: true, fields: { ...fields, norm: "z" } },
        z: [[-2.099087, null, null, null]],
      },
      { ...cells, meta: { role: "zero", fields, values: { norm: 0 } }, z: [[null, 1, null, null]] },
    ),
  ).toEqual(["run,step,layer,norm", "a,3,h.0,0.00796", "a,5,h.0,0"]);
});

test("drawing coordinates and decoration are left out", () => {
  const drawn = { type: "scatter3d", x: [1, 2], y: [3, 4], z: [0.0746, 0.5] };
  expect(
    csvOf(
      { ...drawn, meta: { role: "path", fields: { x: "x" }, values: { loss: [0.00796, null] } } },
      { ...drawn, meta: { role: "fixed", values: { run: "b", loss: 7 } } },
      { ...drawn, meta: { role: "cursor" } },
    ),
  ).toEqual(["run,x,loss", "a,1,0.00796", "a,2,", "b,,7"]);
});

test("a table gives its numbers unrounded", () => {
  const span = { role: "", special: false, tokens: 1, run: "", step: null };
  const row = [
    [{ ...span, text: "1.2e-4", value: 1.234e-4 }],
    [{ ...span, text: "&lt;", value: null }],
  ];
  const lines = linesOf({ sheet: { columns: ["lr", "note"], rows: [row] } });
  expect(lines).toEqual(["run,lr,note", "a,0.0001234,&lt;"]);
});

test.each([
  ["=1+1", "'=1+1"],
  ["@sum", "'@sum"],
  ['a,"b"', '"a,""b"""'],
  ["&lt;b&gt;&amp;lt;", "<b>&lt;"],
])("the name %s stays text", (name, cell) => {
  const meta: Meta = { role: "fixed", fields: { name: "x", value: "y" } };
  expect(csvOf({ type: "bar", meta, x: [name], y: [-2] })[1]).toBe(`a,${cell},-2`);
});
