import type { Panel } from "../data/wire";
import { toCsv } from "./csv";
import { type Drawing, escaped } from "./figure";
import { Plotly } from "./plotly";

const TITLE_PIXELS = 40;

export function downloadCsv(panel: Panel, name: string): void {
  const url = URL.createObjectURL(new Blob([toCsv(panel)], { type: "text/csv" }));
  save(url, `${name}.csv`);
  URL.revokeObjectURL(url);
}

/** The plot as it stands, camera and zoom included, under its title. */
export async function downloadPicture(
  plot: HTMLElement,
  format: "png" | "svg",
  title: string,
  keyed: boolean,
  name: string,
): Promise<void> {
  const { data, layout } = plot as HTMLElement & Drawing;
  const margin = { ...layout.margin, t: layout.margin.t + TITLE_PIXELS };
  const heading = { text: escaped(title), x: 0.01, y: 1, yanchor: "top", pad: { t: 12 } };
  // On the page the list of runs is their legend, and the picture leaves the page.
  const runs = data.some((trace) => trace.meta.run !== undefined);
  const legend = (keyed || runs) && { showlegend: true, margin: { ...margin, autoexpand: true } };
  const picture = { data, layout: { ...layout, margin, title: heading, ...legend } };
  const size = { width: Math.max(plot.clientWidth, 720), height: plot.clientHeight + TITLE_PIXELS };
  const scale = format === "png" ? 2 : 1;
  save(await Plotly.toImage(picture, { format, scale, ...size }), `${name}.${format}`);
}

function save(href: string, download: string): void {
  Object.assign(document.createElement("a"), { href, download }).click();
}
