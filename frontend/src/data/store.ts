/** The runs, kept up to date. */
import { signal } from "@preact/signals";
import type { Source } from "./source";
import type { Index } from "./wire";

const MILLISECONDS_BETWEEN_POLLS = 2000;

export const index = signal<Index | null>(null);
export const trouble = signal("");

export function complain(error: Error): void {
  trouble.value = error.message;
}

export function colourOf(name: string): string {
  const { runs = [], palette = [] } = index.peek() ?? {};
  // In the order of their start, so that a new run changes no other's colour.
  const oldestFirst = runs.toSorted((a, b) => a.started - b.started);
  return palette[oldestFirst.findIndex((run) => run.name === name) % palette.length] ?? "gray";
}

export function poll(source: Source): void {
  let known = "";
  const ask = async () => {
    if (!document.hidden || !index.value) {
      await source.index().then((latest) => {
        trouble.value = "";
        if (JSON.stringify(latest) !== known) index.value = latest;
        known = JSON.stringify(latest);
      }, complain);
    }
    const pause = index.value?.loading ? 100 : MILLISECONDS_BETWEEN_POLLS;
    if (source.writtenAt === null) setTimeout(ask, pause);
  };
  ask();
}
