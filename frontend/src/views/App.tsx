import { useEffect } from "preact/hooks";
import { activeFilters } from "../data/query";
import { details, selected, view } from "../data/selection";
import type { Source } from "../data/source";
import { index, trouble } from "../data/store";
import { state, update } from "../state";
import { Display, Filters } from "./Controls";
import { Page } from "./Page";
import { RunList } from "./RunList";
import { RunState } from "./RunState";
import { Steering } from "./Steering";
import { Tabs, turnPage } from "./Tabs";
import { playing, stepBy, Timeline } from "./Timeline";
import { Welcome } from "./Welcome";

export function App({ source }: { source: Source }) {
  useEffect(() => {
    addEventListener("keydown", onKey);
    return () => removeEventListener("keydown", onKey);
  }, []);

  if (!index.value?.runs.length) return <Welcome />;
  const [listing, isLive] = [selected.value, source.writtenAt === null];
  const run = listing && details.value;
  const isCurrent = run?.name === listing?.name;
  return (
    <div class={run?.views.length === 1 ? "app summary" : "app"}>
      <aside>
        <RunList />
        {run && isLive && (run.kinds.length > 0 || activeFilters().length > 0) && (
          <Filters run={run} />
        )}
        <Display themeable={!isLive} />
        {run && isLive && isCurrent && <Steering key={listing.id} run={listing} details={run} />}
      </aside>
      <div class="work">
        {run && <Tabs />}
        {run && <Timeline run={run} />}
        {listing && <RunState run={listing} writtenAt={source.writtenAt} />}
        {trouble.value && (
          <p class="trouble" role="alert">
            {trouble.value}
          </p>
        )}
        <main key={view.value?.name} aria-busy={!isCurrent}>
          {run && view.value ? (
            <Page source={source} run={run} view={view.value} />
          ) : (
            <p class="nothing">{listing ? "Loading…" : whyNoRun()}</p>
          )}
        </main>
      </div>
    </div>
  );
}

function whyNoRun(): string {
  const name = state.run.value;
  return name
    ? `There is no run ${name}. A new run appears after its first step.`
    : "Choose a run.";
}

function onKey(event: KeyboardEvent): void {
  const target = event.target as HTMLElement;
  if (target.matches("input, select") || event.ctrlKey || event.metaKey || event.altKey) return;
  const actions: Record<string, () => void> = {
    ArrowLeft: () => stepBy(event.shiftKey ? -10 : -1),
    ArrowRight: () => stepBy(event.shiftKey ? 10 : 1),
    "[": () => turnPage(-1),
    "]": () => turnPage(1),
    p: () => {
      playing.value = !playing.value;
    },
    Escape: () => update({ first: null, last: null, step: null }),
  };
  if (!Object.hasOwn(actions, event.key)) return;
  event.preventDefault();
  actions[event.key]?.();
}
