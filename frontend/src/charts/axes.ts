/** The parts of a layout that depend on the reader's choices. */
import { escaped, hasCells, type Layout, type Trace, type Value } from "./figure";

export const ACCENT = "#f57c00";

/** Whether a logarithmic axis has a place for every value. */
export function fitsLogAxis(data: Trace[]): boolean {
  const values = data.flatMap((trace) => (trace.yaxis ? [] : (trace.y as Value[])));
  return data.some(hasCells) || values.every((value) => value === null || value > 0);
}

export function scaled(layout: Layout, data: Trace[], scale: string): Layout {
  const { yaxis } = layout;
  if (scale === "auto" || scale === yaxis?.type || yaxis?.visible === false) return layout;
  if (data.some(hasCells) || (scale === "log" && !fitsLogAxis(data))) return layout;
  return { ...layout, yaxis: { ...yaxis, type: scale, range: undefined } };
}

/** Over one or two decades plotly labels every digit, and the labels collide. */
export function withCalmTicks(layout: Layout, data: Trace[]): Layout {
  if (layout.yaxis?.type !== "log") return layout;
  const values = data.flatMap((trace) => (trace.yaxis ? [] : (trace.y as Value[])));
  const logs = layout.yaxis.range ?? values.flatMap((value) => (value ? Math.log10(value) : []));
  const decades = Math.max(...logs) - Math.min(...logs);
  const dtick = decades > 0.8 && decades < 2.6 ? "D2" : undefined;
  return { ...layout, yaxis: { ...layout.yaxis, dtick } };
}

/** Outlines the chosen block's row in a map, or in a grid its chosen head or expert. */
export function withChoiceMarked(
  layout: Layout,
  data: Trace[],
  choices: Record<string, string>,
  picks: Record<string, string>,
): Layout {
  const rows = data.find((trace) => trace.type === "heatmap")?.y ?? [];
  const row = choices.block ? rows.indexOf(escaped(choices.block)) : -1;
  if (row < 0) return layout;
  const column = Number.parseInt(choices[picks.x ?? ""] ?? "", 10);
  const across =
    column >= 0 ? { x0: column - 0.5, x1: column + 0.5 } : { xref: "paper", x0: 0, x1: 1 };
  const line = { color: ACCENT, width: 2.5 };
  const outline = { type: "rect", name: "chosen", ...across, y0: row - 0.5, y1: row + 0.5, line };
  return { ...layout, shapes: [...((layout.shapes as object[]) ?? []), outline] };
}
