import { useEffect, useRef, useState } from "preact/hooks";
import { queryOf, runsOf } from "../data/query";
import type { Source } from "../data/source";
import { resumeAt, splice } from "../data/splice";
import { trouble } from "../data/store";
import type { Card, Panel, Query } from "../data/wire";

interface Wish {
  query: Query;
  /** Changes with the query, and when a run starts again. */
  subject: string;
  /** Also changes when a run grows. */
  edition: string;
}

interface Answer extends Wish {
  panel?: Panel;
  error?: string;
}

/** A card's panel, kept up to date while `wanted`. At most one request is under way at a time. */
export function usePanel(source: Source, card: Card, wanted: boolean) {
  const [query, runs] = [queryOf(card), runsOf(card)];
  const subject = JSON.stringify([query, runs.map((run) => [run.id, run.started])]);
  // An error that comes or clears is a reason to ask again.
  const edition = JSON.stringify([subject, runs.map((run) => run.version), trouble.value]);
  const [answer, setAnswer] = useState<Answer>();
  const asking = useRef(false);

  useEffect(() => {
    if (!wanted || asking.current || answer?.edition === edition) return;
    asking.current = true;
    const wish = { query, subject, edition };
    const old = answer?.subject === subject ? answer.panel : undefined;
    fetchPanel(source, card, query, old)
      .then(
        (panel): Answer => ({ ...wish, panel }),
        (error: Error): Answer => ({ ...wish, panel: old, error: error.message }),
      )
      .then((latest) => {
        asking.current = false;
        setAnswer(latest);
      });
  }, [wanted, edition, answer]);

  return { panel: answer?.panel, error: answer?.error, current: answer?.edition === edition };
}

async function fetchPanel(source: Source, card: Card, query: Query, old?: Panel): Promise<Panel> {
  const since = old ? resumeAt(old) : null;
  if (old && since !== null) {
    const whole = splice(old, await source.panel(card, { ...query, since }), since);
    if (whole) return whole;
  }
  return source.panel(card, query);
}
