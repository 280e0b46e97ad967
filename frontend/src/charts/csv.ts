import { cellValue, type Drawing, hasCells, type Trace, unescaped, type Value } from "./figure";

type Cell = Value | string | undefined;

/** A row for each point or cell of a chart, before smoothing. No value is an empty cell. */
export function toCsv({ data, layout }: Drawing): string {
  const axes = layout.scene ?? layout;
  const [x, y] = [axes.xaxis?.title?.text ?? "x", axes.yaxis?.title?.text ?? "layer"];
  const header = data.some(hasCells) ? ["series", x, y, "value"] : ["series", x, y];
  const rows = data.flatMap(rowsOf).map((row) => header.map((_, column) => row[column]));
  return [header, ...rows].map((row) => `${row.map(quoted).join(",")}\n`).join("");
}

function rowsOf(trace: Trace): Cell[][] {
  const broken = trace.meta.role === "broken";
  if (hasCells(trace)) {
    return trace.z.flatMap((row, at) =>
      row.flatMap((z, column) => {
        const value = broken ? "nan" : Number(cellValue(trace, z)?.toPrecision(6));
        return z === null ? [] : [[trace.name, trace.x[column], trace.y[at], value]];
      }),
    );
  }
  const name = trace.meta.role === "spread" ? `${trace.name} (extremes)` : trace.name;
  return trace.x.map((x, at) => {
    const layer = trace.customdata?.[at];
    return [
      name,
      typeof layer === "string" ? layer : x,
      broken ? "nan" : trace.y[at],
      trace.z?.[at],
    ];
  });
}

function quoted(cell: Cell): string {
  if (typeof cell !== "string") return String(cell ?? "");
  // A spreadsheet would run text that starts like this as a formula.
  const formula = /^[=+\-@\t\r]/.test(cell) && Number.isNaN(Number(cell));
  const text = `${formula ? "'" : ""}${unescaped(cell)}`;
  return /[",\n\r]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
}
