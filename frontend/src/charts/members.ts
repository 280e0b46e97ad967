import type { Points, Trace } from "./figure";

// As many lines as there are colours.
const MAX_DISTINCT_COLOURS = 10;

/**
 * Joins the heads or experts that are not chosen into one grey trace, behind the chosen one.
 * plotly's time goes by the trace, so this is also what keeps 64 heads quick.
 */
export function withOthersMerged(data: Trace[], choices: Record<string, string>): Trace[] {
  const members = data.filter(
    (trace): trace is Points => !!trace.meta.member && trace.meta.role !== "broken",
  );
  const chosen = choices[members[0]?.meta.member?.[0] ?? ""];
  const lines = members.filter((trace) => trace.meta.role === "line");
  if (!lines.length || (!chosen && lines.length <= MAX_DISTINCT_COLOURS)) return data;
  const others = members.filter((trace) => trace.meta.member?.[1] !== chosen);
  // A line's extremes pass through its mean, so they are enough.
  const spread = new Set(others.flatMap(({ name, meta }) => (meta.role === "spread" ? name : [])));
  const drawn = others.filter(({ name, meta }) => meta.role === "spread" || !spread.has(name));
  const merged: Points = {
    type: "scatter",
    mode: "lines",
    name: "others",
    meta: { role: "fixed" },
    x: drawn.flatMap(({ x }) => [...x, null]),
    y: drawn.flatMap(({ y }) => [...y, null]),
    customdata: drawn.flatMap(({ x, name }) => Array<string>(x.length + 1).fill(name)),
    line: { color: "#8a919e", width: 1 },
    opacity: 0.5,
    hovertemplate: "step %{x}<br>%{y:.5~g}<extra>%{customdata}</extra>",
    // After one sample there is no line to draw yet.
    ...(drawn.every(({ x }) => x.length === 1) && {
      mode: "markers",
      marker: { color: "#8a919e" },
    }),
  };
  return [merged, ...data.filter((trace) => !others.includes(trace as Points))];
}
