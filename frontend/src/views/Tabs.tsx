/** The views that the run has, grouped by the question that they answer. */
import { computed } from "@preact/signals";
import { details, view } from "../data/selection";
import { index } from "../data/store";
import { navigate } from "../state";

const offered = computed(() =>
  (details.value?.views ?? []).filter((each, at) => {
    const hasCharts = each.cards.length && (index.value?.runs.length ?? 0) >= each.least_runs;
    // The current view stays when another run is selected, and says why that run lacks it.
    return hasCharts || at === 0 || each === view.value;
  }),
);

export function turnPage(by: number): void {
  const at = offered.value.findIndex((each) => each.name === view.value?.name);
  const next = offered.value.at((at + by) % offered.value.length);
  if (next) navigate({ view: next.name });
}

export function Tabs() {
  const groups = [...new Set(offered.value.map((each) => each.group))];
  return (
    <nav aria-label="Views">
      {groups.map((group) => (
        <fieldset key={group}>
          <legend>{group}</legend>
          {offered.value
            .filter((each) => each.group === group)
            .map((each) => (
              <button
                key={each.name}
                type="button"
                aria-current={each === view.value ? "page" : undefined}
                onClick={() => navigate({ view: each.name })}
              >
                {each.title}
              </button>
            ))}
        </fieldset>
      ))}
    </nav>
  );
}
