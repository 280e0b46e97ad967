import type { Listing } from "./wire";

/** Every word must hold: `name=value` of a setting, and any other as part of the run's name. */
export function matches(run: Listing, search: string): boolean {
  return search.split(/\s+/).every((word) => {
    const [, name, value] = word.match(/^([^=]+)=(.*)$/) ?? [];
    const setting = name && Object.hasOwn(run.settings, name) ? run.settings[name] : undefined;
    if (!value || !setting) return run.name.toLowerCase().includes(word.toLowerCase());
    // So that 1e-3 finds 0.001.
    return setting.toLowerCase() === value.toLowerCase() || Number(setting) === Number(value);
  });
}
