import { useEffect, useLayoutEffect, useRef, useState } from "preact/hooks";
import { select } from "../data/selection";
import type { Card } from "../data/wire";
import { dark } from "../host";
import { choose, state, update } from "../state";
import { type Drawing, isAlongSteps, type Layout, unescaped } from "./figure";
import { type PlotElement, Plotly, type Point } from "./plotly";
import { themed } from "./themed";

interface Props {
  card: Card;
  drawing: Drawing;
  /** The reader's zoom is kept for as long as this stays the same. */
  subject: string;
  onDrawn(drawing: Drawing): void;
}

export function Plot({ card, drawing, subject, onDrawn }: Props) {
  const element = useRef<HTMLDivElement>(null);
  const listening = useRef(false);
  const [width, setWidth] = useState(0);
  const isDark = dark.value;

  useEffect(() => {
    const plot = element.current;
    if (!plot) return;
    const observer = new ResizeObserver(() => setWidth(plot.clientWidth));
    observer.observe(plot);
    return () => {
      observer.disconnect();
      Plotly.purge(plot);
    };
  }, []);

  useLayoutEffect(() => {
    const plot = element.current;
    if (!plot || !width) return;
    const layout = themed(drawing.layout, isDark);
    Object.assign(layout, {
      width,
      height: plot.clientHeight,
      uirevision: subject,
      showlegend: false,
    });
    if (layout.scene) Object.assign(layout.scene, { uirevision: "kept" }, savedCamera(card));
    const ranged = card.follows === "steps";
    if (ranged) {
      layout.hoverdistance = -1;
      const range = [...(layout.xaxis?.range ?? [])];
      layout.xaxis = { ...layout.xaxis, range, uirevision: `${state.first} ${state.last}` };
    }
    const config = {
      displayModeBar: false,
      showTips: false,
      scrollZoom: false,
      doubleClick: ranged ? false : "reset",
    };
    Plotly.react(plot, { data: drawing.data, layout, config }).then((drawn) => {
      if (!listening.current) listen(drawn, card, layout);
      listening.current = true;
      onDrawn(drawing);
    });
  }, [drawing, width, isDark]);

  return (
    <>
      <div class="plot" ref={element} role="img" aria-label={card.title} />
      {isAlongSteps(drawing.layout) && <Cursor layout={drawing.layout} />}
    </>
  );
}

/** Laid over the plot, so that moving it redraws nothing. */
function Cursor({ layout: { xaxis, margin } }: { layout: Layout }) {
  const [first = 0, last = 1] = xaxis?.range ?? [];
  const step = state.step.value;
  if (step === null || step < first || step > last) return null;
  const share = (step - first) / (last - first);
  const left = `calc(${margin.l}px + (100% - ${margin.l + margin.r}px) * ${share})`;
  return <div class="cursor" style={{ left, top: `${margin.t}px`, bottom: `${margin.b}px` }} />;
}

function savedCamera(card: Card): object {
  try {
    return { camera: JSON.parse(state.cameras.peek()[card.chart] ?? "") };
  } catch {
    return {};
  }
}

function listen(plot: PlotElement, card: Card, layout: Layout): void {
  if (layout.scene) {
    plot.on("plotly_relayout", ({ "scene.camera": camera }) => {
      if (!camera) return;
      const rounded = (_: string, value: unknown) =>
        typeof value === "number" ? Number(value.toFixed(3)) : value;
      const { eye, center } = camera as Record<string, object>;
      const saved = JSON.stringify({ eye, center }, rounded);
      update({ cameras: { ...state.cameras.peek(), [card.chart]: saved } });
    });
    return; // In three dimensions, plotly takes every drag for a click too.
  }
  plot.on("plotly_click", ({ points: [point] }) => point && pick(point, card, layout));
  if (card.follows !== "steps") return;
  plot.on("plotly_doubleclick", () => update({ first: null, last: null }));
  plot.on("plotly_relayout", (changes) => {
    const [first, last] = [changes["xaxis.range[0]"], changes["xaxis.range[1]"]];
    if (typeof first !== "number" || typeof last !== "number") return;
    update({ first: Math.max(Math.floor(first), 0), last: Math.max(Math.ceil(last), 1) });
  });
}

function pick(point: Point, card: Card, layout: Layout): void {
  const read = (attribute: string) => point[attribute as keyof Point];
  if (isAlongSteps(layout)) {
    update({ step: Math.round(Number(read(point.data.meta.fields?.step ?? "x"))) });
  }
  for (const [attribute, key] of Object.entries(card.picks)) {
    if (read(attribute) === undefined) continue;
    const name = unescaped(String(read(attribute)));
    if (key === "run") select(name);
    else choose({ [key]: name });
  }
}
