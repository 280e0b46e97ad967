import { useEffect, useMemo, useRef, useState } from "preact/hooks";
import type { Source } from "../data/source";
import { colourOf, focused } from "../data/store";
import type { Card, Panel } from "../data/wire";
import { state } from "../state";
import { Choices } from "./Choices";
import { downloadCsv, downloadPng } from "./download";
import { type Drawing, tracesOf } from "./figure";
import { Legend } from "./Legend";
import { Plot } from "./Plot";
import { SheetView } from "./SheetView";
import { styled } from "./styled";
import { usePanel } from "./usePanel";

export function ChartCard({ source, card }: { source: Source; card: Card }) {
  const element = useRef<HTMLElement>(null);
  const [visible, setVisible] = useState(false);
  const [drawn, setDrawn] = useState<Drawing>();
  const { panel, error, current } = usePanel(source, card, visible);
  const [hidden, setHidden] = useState<string[]>([]);
  const drawing = useDrawing(panel, hidden);

  // A card that is out of sight neither fetches nor draws.
  useEffect(() => {
    const observer = new IntersectionObserver((seen) => setVisible(!!seen.at(-1)?.isIntersecting));
    if (element.current) observer.observe(element.current);
    return () => observer.disconnect();
  }, []);

  const shown = visible ? drawing : drawing && drawn;
  const name =
    [focused.value?.name, card.chart, card.part].join(" ").match(/\w+/g)?.join("-") ?? "";
  const savePng = () => {
    const plot = element.current?.querySelector<HTMLElement>(".plot");
    if (plot) downloadPng(plot, card.title, !!drawing?.layout.showlegend, name);
  };

  return (
    <section
      ref={element}
      class={`card ${card.size}`}
      data-chart={card.chart}
      aria-label={card.title}
      aria-busy={!current || drawn !== (drawing ?? drawn)}
    >
      <header>
        <h2 title={card.title}>{card.title}</h2>
        {panel?.figure && (
          <div class="exports">
            <button type="button" onClick={savePng}>
              PNG
            </button>
            <button type="button" onClick={() => downloadCsv(panel.figure as Drawing, name)}>
              CSV
            </button>
          </div>
        )}
      </header>
      <p class="reading">{card.reading}</p>
      {panel && <Choices panel={panel} />}
      {!!shown?.layout.showlegend && (
        <Legend traces={shown.data} hidden={hidden} onChange={setHidden} />
      )}
      <div class="canvas">
        {shown ? (
          <Plot card={card} drawing={shown} onDrawn={setDrawn} />
        ) : panel?.sheet ? (
          <SheetView sheet={panel.sheet} />
        ) : (
          <p class="nothing">{error ?? panel?.notes.join(" ") ?? "Loading…"}</p>
        )}
      </div>
      <p class="notes">{(shown || panel?.sheet) && (error ?? panel?.notes.join(" "))}</p>
    </section>
  );
}

function useDrawing(panel: Panel | undefined, hidden: string[]): Drawing | undefined {
  const roles = new Set(panel && tracesOf(panel).map((trace) => trace.meta.role));
  const look = {
    scale: state.scale.value,
    colours: state.colours.value,
    smoothing: roles.has("line") ? Math.min(state.smoothing.value ?? 0, 99) : 0,
    choices: state.choices.value,
    hidden,
    step: roles.has("path") ? state.step.value : null,
    colourOf,
  };
  return useMemo(
    () => (panel?.figure ? styled(panel.figure as Drawing, look) : undefined),
    [panel, ...Object.values(look)],
  );
}
