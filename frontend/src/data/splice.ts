/** Cutting and joining panels along the steps, so that a live run sends only what is new. */
import { type Layout, type Trace, tracesOf } from "../charts/figure";
import type { Panel } from "./wire";

// With fewer points than this, the whole panel costs no more than its end.
const POINTS_WORTH_KEEPING = 48;

/** The step from which to ask again: the start of the last bin of the trace that ends first. */
export function resumeAt(panel: Panel): number | null {
  const traces = tracesOf(panel).filter(({ meta }) => meta.role === "line" || meta.role === "map");
  if (!panel.stride || !traces.some(({ x }) => x.length >= POINTS_WORTH_KEEPING)) return null;
  const end = Math.min(...traces.map(({ x }) => Number(x.at(-1))));
  return Math.max(Math.floor((end - 1) / panel.stride) * panel.stride + 1, 0);
}

/** `old` up to `since`, then `tail`. Null if the two do not fit, and the whole must be fetched. */
export function splice(old: Panel, tail: Panel, since: number): Panel | null {
  if (!old.figure || !tail.figure || old.stride !== tail.stride) return null;
  // A new zero has no place on a logarithmic axis.
  if (isLogarithmic(old) && !isLogarithmic(tail)) return null;
  const earlier = tracesOf(old).filter(isAlongSteps);
  const later = tracesOf(tail).filter(isAlongSteps);
  // The cells of a map are as wide as the gaps between them, so it must not have one.
  const open = earlier.filter(({ type, x }) => type !== "heatmap" || Number(x.at(-1)) >= since);
  if (!later.every((next) => open.some((trace) => continues(trace, next)))) return null;
  const data = earlier.map((trace) => {
    const head = cut(trace, (step) => step < since);
    const next = later.find((each) => continues(trace, each));
    return next ? joined(head, next) : head;
  });
  data.push(...tracesOf(tail).filter((trace) => !isAlongSteps(trace)));
  const { xaxis, shapes, annotations } = tail.figure.layout;
  return {
    ...tail,
    notes: [...new Set([...old.notes, ...tail.notes])],
    figure: { data, layout: { ...old.figure.layout, xaxis, shapes, annotations } },
  };
}

export function between(panel: Panel, first: number | null, last: number | null): Panel {
  if (!panel.figure || (first === null && last === null)) return panel;
  const layout = panel.figure.layout as Layout;
  const [start = 0, end = 1] = layout.xaxis?.range ?? [];
  const [low, high, reach] = [first ?? start, last ?? end, panel.stride ?? 1];
  const data = tracesOf(panel).map((trace) =>
    cut(trace, (step) => step >= low - reach && step <= high + reach),
  );
  const xaxis = { ...layout.xaxis, range: [low, high] };
  return { ...panel, figure: { data, layout: { ...layout, xaxis } } };
}

function isLogarithmic(panel: Panel): boolean {
  return (panel.figure?.layout as Layout | undefined)?.yaxis?.type === "log";
}

function isAlongSteps(trace: Trace): boolean {
  return trace.meta.role !== "fixed";
}

function continues(trace: Trace, next: Trace): boolean {
  if (trace.name !== next.name || trace.meta.role !== next.meta.role) return false;
  if (trace.type !== "heatmap" || next.type !== "heatmap") return true;
  const { zmin = 0, zmax = 1 } = trace;
  const slack = (zmax - zmin) / 10;
  const onScale = (next.zmax ?? zmax) <= zmax && (next.zmin ?? zmin) >= zmin - slack;
  return onScale && String(trace.y) === String(next.y);
}

function cut(trace: Trace, keeps: (step: number) => boolean): Trace {
  const kept = <Item>(items: Item[]) => items.filter((_, at) => keeps(Number(trace.x[at])));
  const x = kept(trace.x);
  return trace.type === "heatmap"
    ? { ...trace, x, z: trace.z.map(kept), text: trace.text?.map(kept) }
    : { ...trace, x, y: kept(trace.y) };
}

function joined(head: Trace, next: Trace): Trace {
  const x = [...head.x, ...next.x];
  if (head.type !== "heatmap" || next.type !== "heatmap") {
    return { ...head, x, y: [...head.y, ...next.y] };
  }
  const beside = <Cell>(left: Cell[][], right: Cell[][] = []) =>
    left.map((row, at) => [...row, ...(right[at] ?? [])]);
  const text = head.text && beside(head.text, next.text);
  return { ...head, x, z: beside(head.z, next.z), text };
}
