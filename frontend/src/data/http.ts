import type { Source } from "./source";

export const httpSource: Source = {
  writtenAt: null,
  index: () => get("index", {}),
  details: (run) => get("details", { run }),
  cards: (view, runs) => get("cards", [["view", view], ...runs.map((run) => ["run", run])]),
  panel: (card, query) => get("panel", { chart: card.chart, query: JSON.stringify(query) }),
};

function get<Reply>(
  route: string,
  parameters: Record<string, string> | string[][],
): Promise<Reply> {
  return ask(`${route}?${new URLSearchParams(parameters)}`);
}

/** The URL is relative, so that it works under --path_prefix and behind a proxy. */
export async function ask<Reply>(url: string, request?: RequestInit): Promise<Reply> {
  const response = await fetch(url, request).catch(() => {
    throw new Error("TensorBoard does not answer. Check that it is still running.");
  });
  if (response.ok) return response.json();
  const explained = response.headers.get("Content-Type")?.startsWith("text/plain");
  throw new Error(
    explained
      ? await response.text()
      : `TensorBoard answered with status ${response.status}. Its console says why.`,
  );
}
