import { useEffect, useState } from "preact/hooks";
import { ChartCard } from "../charts/ChartCard";
import { compared } from "../data/selection";
import type { Source } from "../data/source";
import { complain } from "../data/store";
import type { Card, Details, View } from "../data/wire";
import { hasWebgl } from "../host";
import { Findings, Gaps, Tiles, VerdictBox } from "./Health";
import { SettingsTable } from "./SettingsTable";

export function Page({ source, run, view }: { source: Source; run: Details; view: View }) {
  const overview = view.name === "overview";
  const cards = useCards(source, view);
  return (
    <>
      {overview && <VerdictBox verdict={run.verdict} />}
      {view.name === "convergence" && <VerdictBox verdict={run.convergence} />}
      {overview && <Tiles run={run} />}
      <Findings
        findings={run.findings.filter((finding) => overview || finding.view === view.name)}
        advice={overview ? run.forecast?.advice : undefined}
      />
      {view.name === "compare" && <SettingsTable />}
      <div class="cards">
        {drawable(cards).map((card) => (
          <ChartCard key={`${card.chart} ${card.part}`} source={source} card={card} />
        ))}
      </div>
      {view.absent.map(({ titles, reason }) => (
        <section class="absent" key={reason}>
          <h2>Not measured: {titles.join("; ")}</h2>
          <p>{reason}</p>
        </section>
      ))}
      {overview && <Gaps run={run} />}
    </>
  );
}

/** A view of overlays has a card for whatever any of the ticked runs has. */
function useCards(source: Source, view: View): Card[] {
  const [ofAll, setOfAll] = useState<Card[]>([]);
  const runs = view.overlays ? compared.value : [];
  const edition = JSON.stringify(runs.map((run) => [run.name, run.version]));
  useEffect(() => {
    let isWanted = true;
    const names = runs.map((run) => run.name);
    if (names.length < 2) setOfAll([]);
    else source.cards(view.name, names).then((cards) => isWanted && setOfAll(cards), complain);
    return () => {
      isWanted = false;
    };
  }, [edition]);
  const isNew = (card: Card) =>
    card.scope === "overlay" &&
    !view.cards.some(({ chart, part }) => chart === card.chart && part === card.part);
  return [...view.cards, ...ofAll.filter(isNew)];
}

/** Without WebGL a chart gives way to its flat twin, which is shown once. */
function drawable(cards: Card[]): Card[] {
  return cards.flatMap((card) => {
    if (!card.without_webgl || hasWebgl()) return [card];
    if (cards.some((other) => other.chart === card.without_webgl)) return [];
    const reading = "It is drawn as contours, because this browser has no WebGL.";
    return [{ ...card, chart: card.without_webgl, reading }];
  });
}
