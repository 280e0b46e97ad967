import { useEffect, useMemo, useRef, useState } from "preact/hooks";
import type { Source } from "../data/source";
import { colourOf, focused } from "../data/store";
import type { Card, Choice, Panel } from "../data/wire";
import { choose, state } from "../state";
import { downloadCsv, downloadPng } from "./download";
import { type Drawing, tracesOf } from "./figure";
import { Plot } from "./Plot";
import { styled } from "./styled";
import { usePanel } from "./usePanel";

const LABELS: Record<string, string> = { surface: "at step", colour: "colour by" };

export function ChartCard({ source, card }: { source: Source; card: Card }) {
  const element = useRef<HTMLElement>(null);
  const [visible, setVisible] = useState(false);
  const [drawn, setDrawn] = useState<Drawing>();
  const { panel, error, current } = usePanel(source, card, visible);
  const drawing = useDrawing(panel);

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
    if (plot) downloadPng(plot, card.title, name);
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
      {panel && <Choices card={card} panel={panel} />}
      <div class="canvas">
        {shown ? (
          <Plot card={card} drawing={shown} onDrawn={setDrawn} />
        ) : (
          <p class="nothing">{error ?? panel?.notes.join(" ") ?? "Loading…"}</p>
        )}
      </div>
      <p class="notes">{shown && (error ?? panel?.notes.join(" "))}</p>
    </section>
  );
}

function useDrawing(panel: Panel | undefined): Drawing | undefined {
  const roles = new Set(panel && tracesOf(panel).map((trace) => trace.meta.role));
  const look = {
    scale: state.scale.value,
    colours: state.colours.value,
    smoothing: roles.has("line") ? Math.min(state.smoothing.value ?? 0, 99) : 0,
    block: state.choices.value.block,
    head: state.choices.value.head,
    step: roles.has("path") ? state.step.value : null,
    colourOf,
  };
  return useMemo(
    () => (panel?.figure ? styled(panel.figure as Drawing, look) : undefined),
    [panel, ...Object.values(look)],
  );
}

function Choices({ card, panel }: { card: Card; panel: Panel }) {
  const heads = [...new Set(tracesOf(panel).flatMap((trace) => trace.meta.head ?? []))];
  const head: Choice = {
    key: "head",
    options: ["", ...heads],
    chosen: state.choices.value.head ?? "",
  };
  const choices = heads.length ? [...panel.choices, head] : panel.choices;
  const step = panel.step !== null && !choices.some((choice) => choice.key === "surface");
  if (!choices.length && !step) return null;
  return (
    <div class="choices">
      {choices.map(({ key, options, chosen }) => (
        <label key={`${card.chart} ${key}`}>
          {LABELS[key] ?? key}
          <select value={chosen} onChange={(event) => choose({ [key]: event.currentTarget.value })}>
            {options.map((option) => (
              <option key={option} value={option}>
                {option || "all"}
              </option>
            ))}
          </select>
        </label>
      ))}
      {step && <span class="moment">at step {panel.step?.toLocaleString("en")}</span>}
    </div>
  );
}
