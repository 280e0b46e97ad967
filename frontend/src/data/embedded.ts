/** A report's data. Whatever it is asked for and does not hold, it says so. */
import { overlaid } from "./overlay";
import type { Source } from "./source";
import { between } from "./splice";
import type { Archive, Card, Entry, Panel, Query } from "./wire";

export async function unpack(base64: string): Promise<Archive> {
  const bytes = Uint8Array.from(atob(base64), (letter) => letter.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Response(stream).json();
}

export function embeddedSource(archive: Archive): Source {
  const detailsOf = (run: string) => archive.details.find((each) => each.name === run);
  const cardsOf = (view: string, run: string) =>
    detailsOf(run)?.views.find((each) => each.name === view)?.cards ?? [];
  return {
    writtenAt: archive.written_at,
    index: async () => archive.index,
    async details(run) {
      const details = detailsOf(run);
      if (!details) throw new Error(`There is no run ${run} in this report.`);
      return details;
    },
    async cards(view, runs) {
      const cards = runs.flatMap((run) => cardsOf(view, run));
      return [...new Map(cards.map((card) => [`${card.chart} ${card.part}`, card])).values()];
    },
    async panel(card, query) {
      const panel = panelIn(archive, card, query);
      return card.follows === "steps" ? zoomed(panel, query) : panel;
    },
  };
}

function panelIn(archive: Archive, card: Card, query: Query): Panel {
  const [own = "", ...others] = query.runs;
  const entries = archive.entries.filter((e) => e.chart === card.chart && e.part === card.part);
  const of = (owner?: string) => entries.filter((entry) => entry.run === owner);
  if (card.scope === "overlay") return overlayOf(archive, card, query, of);
  if (card.scope === "pair") return pairOf(of(own), own, others, query);
  const sweep = archive.index.runs.find((run) => run.name === own)?.sweep;
  return nearest(of(card.scope === "sweep" ? sweep : own), query) ?? notHeld(own);
}

function overlayOf(
  archive: Archive,
  card: Card,
  query: Query,
  of: (run: string) => Entry[],
): Panel {
  const hasCard = (run: string) =>
    archive.details
      .find((details) => details.name === run)
      ?.views.some(({ cards }) =>
        cards.some((c) => c.chart === card.chart && c.part === card.part),
      );
  const panels = query.runs.map((run) => nearest(of(run), query));
  const leftOut = query.runs.filter((run, at) => !panels[at] && hasCard(run));
  const empty = query.runs.filter((run, at) => !panels[at]?.figure && !leftOut.includes(run));
  const whole = overlaid(panels.flatMap((panel) => (panel?.figure ? [panel] : [])));
  const notes = [
    ...(leftOut.length ? [`This report does not hold this chart for ${some(leftOut)}.`] : []),
    ...(empty.length ? [`There are no values for ${some(empty)}.`] : []),
  ];
  return { ...whole, notes: [...whole.notes, ...notes] };
}

function pairOf(entries: Entry[], own: string, others: string[], query: Query): Panel {
  if (!others.length) throw new Error("Tick a second run in the list to compare the two.");
  const offered = entries[0]?.panel.choices.find((choice) => choice.key === "against")?.options;
  const options = offered?.filter((run) => others.includes(run)) ?? others;
  const chosen = options.find((run) => run === query.choices.against) ?? options[0] ?? "";
  const unavailable = options.filter((run) => !entries.some((entry) => entry.against === run));
  const choices = options.length > 1 ? [{ key: "against", options, chosen, unavailable }] : [];
  const panel = entries.find((entry) => entry.against === chosen)?.panel;
  const notes = [`This report does not hold ${own} against ${chosen}. The Lens tab can draw it.`];
  return { ...(panel ?? { ...overlaid([]), notes }), choices };
}

/** The one with the most of the query's choices, then the last up to its step, then the first. */
function nearest(entries: Entry[], query: Query): Panel | undefined {
  const panels = entries.map((entry) => entry.panel);
  const unmet = (panel: Panel) =>
    panel.choices.filter(({ key, options, chosen }) => {
      const wish = query.choices[key];
      return wish !== undefined && options.includes(wish) && wish !== chosen;
    });
  const distance = ({ step }: Panel) => {
    if (query.step === null || step === null) return 0;
    return step <= query.step ? query.step - step : query.step + step;
  };
  const [panel] = panels.toSorted(
    (a, b) => unmet(a).length - unmet(b).length || distance(a) - distance(b),
  );
  if (!panel) return undefined;
  const held = panels.flatMap((each) => each.choices);
  const choices = panel.choices.map((choice) => {
    const isHeld = (option: string) =>
      held.some((c) => c.key === choice.key && c.chosen === option);
    return { ...choice, unavailable: choice.options.filter((option) => !isHeld(option)) };
  });
  const notes = unmet(panel).map(
    ({ key, chosen }) =>
      `This report does not hold ${query.choices[key]} here, and shows ${chosen}.`,
  );
  if (query.step !== null && panel.step !== query.step) {
    notes.push("A report holds only some steps. This is the nearest that it has.");
  }
  return { ...panel, choices, notes: [...notes, ...panel.notes] };
}

function zoomed(panel: Panel, { first, last }: Query): Panel {
  const isCoarse = (first !== null || last !== null) && (panel.stride ?? 1) > 1;
  const notes = isCoarse ? ["A report holds no finer detail. The Lens tab has every step."] : [];
  return { ...between(panel, first, last), notes: [...panel.notes, ...notes] };
}

function notHeld(run: string): never {
  throw new Error(`This report does not hold this chart. trl-lens report --run ${run} writes it.`);
}

function some(names: string[]): string {
  return names.slice(0, 3).join(", ") + (names.length > 3 ? ` and ${names.length - 3} more` : "");
}
