/** The reader's choices. Each is a signal of its own, so that a change redraws only what it must. */
import { batch, effect, type Signal, signal } from "@preact/signals";
import { DEFAULTS, fromHash, type State, toHash } from "./url";

// Browsers refuse more than a few changes of the address a second.
const MILLISECONDS_TO_SETTLE = 150;

export const state = Object.fromEntries(
  Object.entries(DEFAULTS).map(([key, value]) => [key, signal(value)]),
) as { [Key in keyof State]: Signal<State[Key]> };

export function update(changes: Partial<State>): void {
  batch(() => {
    for (const [key, value] of Object.entries(changes)) state[key as keyof State].value = value;
  });
}

export function choose(choices: Record<string, string>): void {
  update({ choices: { ...state.choices.value, ...choices } });
}

export function keepInUrl(page: Window): void {
  // In a sandboxed frame, such as W&B's, the page has no address of its own.
  if (page.location.protocol === "about:") return;
  const read = () => update(fromHash(page.location.hash));
  read();
  page.addEventListener("hashchange", read);
  effect(() => {
    const current = Object.fromEntries(Object.entries(state).map(([key, s]) => [key, s.value]));
    const timer = setTimeout(() => {
      const url = new URL(page.location.href);
      url.hash = toHash(current as State, url.hash);
      page.history.replaceState(page.history.state, "", url);
    }, MILLISECONDS_TO_SETTLE);
    return () => clearTimeout(timer);
  });
}
