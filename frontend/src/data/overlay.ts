/** A report holds each run's lines apart, so that it can overlay any choice of runs. */
import { type Layout, tracesOf } from "../charts/figure";
import type { Panel } from "./wire";

const MAX_IN_A_LEGEND = 8;

export function overlaid(panels: Panel[]): Panel {
  const layouts = panels.map((panel) => panel.figure?.layout as Layout);
  const [first] = layouts;
  const blank = { figure: null, notes: [], choices: [], step: null, stride: null, sheet: null };
  if (!first) return { ...blank, context: {} };
  // Runs of different lengths have different bins, so each trace takes its own context along.
  const data = panels.flatMap((panel) =>
    tracesOf(panel).map((trace) => {
      const values = { ...panel.context, ...trace.meta.values };
      return { ...trace, meta: { ...trace.meta, values } };
    }),
  );
  const ends = layouts.flatMap(({ xaxis }) => xaxis?.range?.[1] ?? []);
  const layout = {
    ...Object.assign({}, ...layouts, first),
    xaxis: ends.length ? { ...first.xaxis, range: [0, Math.max(...ends)] } : first.xaxis,
    yaxis: (layouts.find(({ yaxis }) => yaxis?.type !== "log") ?? first).yaxis,
    showlegend: panels.length > 1 && panels.length <= MAX_IN_A_LEGEND,
  };
  return {
    ...blank,
    figure: { data, layout },
    notes: [...new Set(panels.flatMap((panel) => panel.notes))],
    stride: Math.max(...panels.map((panel) => panel.stride ?? 1)),
    context: {},
  };
}
