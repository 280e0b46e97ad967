/** Every word must hold: `name=value` of a setting, and any other as part of the run's name. */
export function matches(run: string, settings: Record<string, string>, search: string): boolean {
  return search.split(/\s+/).every((word) => {
    const [, name, value] = word.match(/^([^=]+)=(.*)$/) ?? [];
    const found = name ? valuesOf(settings, name) : [];
    if (!value || !found.length) return run.toLowerCase().includes(word.toLowerCase());
    // So that 1e-3 finds 0.001.
    const equals = (own: string) => own !== "" && Number(own) === Number(value);
    return found.some((own) => own.toLowerCase() === value.toLowerCase() || equals(own));
  });
}

/** Where no setting has the whole name, `r` finds `peft.r`. */
function valuesOf(settings: Record<string, string>, name: string): string[] {
  const keys = Object.hasOwn(settings, name)
    ? [name]
    : Object.keys(settings).filter((key) => key.endsWith(`.${name}`));
  return keys.map((key) => settings[key] ?? "");
}
