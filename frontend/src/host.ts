/** What the page around the dashboard decides: the theme, and whether there is WebGL. */
import { effect, signal } from "@preact/signals";

export const dark = signal(false);

effect(() => {
  document.documentElement.dataset.theme = dark.value ? "dark" : "light";
});

/** TensorBoard tells its plugins nothing of the theme, but its body has a class for it. */
export function followTensorBoard(host: Window): void {
  const body = host.document.body;
  const read = () => {
    dark.value = body.classList.contains("dark-mode");
  };
  new MutationObserver(read).observe(body, { attributeFilter: ["class"] });
  read();
}

export function followSystemTheme(): void {
  const preference = matchMedia("(prefers-color-scheme: dark)");
  preference.onchange = () => {
    dark.value = preference.matches;
  };
  dark.value = preference.matches;
}

let webgl: boolean | undefined;

export function hasWebgl(): boolean {
  webgl ??= document.createElement("canvas").getContext("webgl") !== null;
  return webgl;
}
