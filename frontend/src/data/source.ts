import type { Card, Details, Index, Panel, Query } from "./wire";

/** Where the dashboard's data comes from: a server, or the report's own file. */
export interface Source {
  /** Whether it has every step and layer, and may get more. */
  live: boolean;
  index(): Promise<Index>;
  details(run: string): Promise<Details>;
  panel(card: Card, query: Query): Promise<Panel>;
}
