/** The runs, kept up to date, and those among them that the reader has chosen. */
import { computed, effect, signal } from "@preact/signals";
import { state } from "../state";
import { matches } from "./search";
import type { Source } from "./source";
import type { Card, Details, Index, Listing, Query } from "./wire";

const MILLISECONDS_BETWEEN_POLLS = 2000;

export const index = signal<Index | null>(null);
export const details = signal<Details | null>(null);
export const trouble = signal("");

export const listed = computed(() =>
  (index.value?.runs ?? []).filter((run) => matches(run, state.search.value)),
);

/** The run that the reader chose, or else the newest. */
export const focused = computed<Listing | undefined>(
  () => listed.value.find((run) => run.name === state.run.value) ?? newestFirst(listed.value)[0],
);

/** The run in focus, then the others that are ticked. */
export const compared = computed(() => {
  const others = listed.value.filter(
    (run) => run !== focused.value && !state.hidden.value.includes(run.name),
  );
  const runs = focused.value ? [focused.value, ...newestFirst(others)] : [];
  return runs.slice(0, index.value?.most_runs);
});

export const lastStep = computed(() => {
  const runs = state.view.value === "compare" ? compared.value : compared.value.slice(0, 1);
  return Math.max(0, ...runs.map((run) => run.last_step));
});

export function colourOf(name: string): string {
  const { runs = [], palette = [] } = index.peek() ?? {};
  return palette[runs.findIndex((run) => run.name === name) % palette.length] ?? "gray";
}

export function runsOf(card: Card): Listing[] {
  return card.compares ? compared.value : compared.value.slice(0, 1);
}

/** Reads only the choices that bear on this card, so that only they fetch it again. */
export function queryOf(card: Card): Query {
  const alongSteps = card.follows === "steps";
  // A head or an expert is only picked out among lines that are already here.
  const { head: _head, expert: _expert, ...choices } = state.choices.value;
  return {
    runs: runsOf(card).map((run) => run.name),
    first: alongSteps ? state.first.value : null,
    last: alongSteps ? state.last.value : null,
    step: card.follows === "cursor" ? state.step.value : null,
    tower: card.layered ? state.tower.value : "",
    first_block: card.layered ? state.firstBlock.value : null,
    last_block: card.layered ? state.lastBlock.value : null,
    kind: card.layered ? state.kind.value : "",
    name: card.layered ? state.name.value : "",
    part: card.part,
    choices,
    since: null,
  };
}

export function follow(source: Source): void {
  const complain = (error: Error) => {
    trouble.value = error.message;
  };
  let known = "";
  const poll = async () => {
    if (!document.hidden || !index.value) {
      await source.index().then((latest) => {
        trouble.value = "";
        if (JSON.stringify(latest) !== known) index.value = latest;
        known = JSON.stringify(latest);
      }, complain);
    }
    if (source.live) setTimeout(poll, index.value?.loading ? 100 : MILLISECONDS_BETWEEN_POLLS);
  };
  poll();

  const edition = computed(() => `${focused.value?.name} ${focused.value?.version}`);
  effect(() => {
    const [asked, run] = [edition.value, focused.peek()];
    // Trouble that clears is a reason to ask again.
    if (!run || trouble.value) return;
    source.details(run.name).then((latest) => {
      if (asked === edition.peek()) details.value = latest;
    }, complain);
  });
}

function newestFirst(runs: Listing[]): Listing[] {
  return runs.toSorted((a, b) => b.started - a.started);
}
