import type { Card, Details, Index, Panel, Query } from "./wire";

/** Where the dashboard's data comes from: a server, or the report's own file. */
export interface Source {
  /** When a report was written, in seconds since 1970. A server has every step, and may get more. */
  writtenAt: number | null;
  index(): Promise<Index>;
  details(run: string): Promise<Details>;
  /** The cards that any of these runs has in a view. */
  cards(view: string, runs: string[]): Promise<Card[]>;
  panel(card: Card, query: Query): Promise<Panel>;
}
