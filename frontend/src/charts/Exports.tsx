import type { RefObject } from "preact";
import { selected } from "../data/selection";
import type { Card, Panel } from "../data/wire";
import { downloadCsv, downloadPicture } from "./download";

interface Props {
  card: Card;
  panel: Panel;
  /** The card's element, which holds the plot. */
  element: RefObject<HTMLElement | null>;
}

export function Exports({ card, panel, element }: Props) {
  const name =
    [selected.value?.name, card.chart, card.part].join(" ").match(/\w+/g)?.join("-") ?? "";
  const savePicture = (format: "png" | "svg") => {
    const plot = element.current?.querySelector<HTMLElement>(".plot");
    const step = panel.step === null ? "" : `, step ${panel.step.toLocaleString("en")}`;
    const { block, layer, branch } = panel.context;
    const title = [card.title, block ?? layer, branch].filter(Boolean).join(", ") + step;
    if (plot) downloadPicture(plot, format, title, !!panel.figure?.layout.showlegend, name);
  };
  return (
    <div class="exports">
      {panel.figure &&
        (["png", "svg"] as const).map((format) => (
          <button key={format} type="button" onClick={() => savePicture(format)}>
            {format.toUpperCase()}
          </button>
        ))}
      <button type="button" onClick={() => downloadCsv(panel, name)}>
        CSV
      </button>
    </div>
  );
}
