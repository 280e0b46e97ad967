import { signal } from "@preact/signals";
import { useRef } from "preact/hooks";
import { ask } from "../data/http";
import { index } from "../data/store";
import type { Details, Listing } from "../data/wire";

interface Sent {
  order: string;
  /** How many answers the run had given before. */
  answers: number;
  error?: string;
}

const ANSWERS_SHOWN = 3;

/** The last order to each launch of a run. It outlasts a visit to another run. */
const lastSent = signal<Record<string, Sent>>({});

export function Steering({ run, details }: { run: Listing; details: Details }) {
  const { answers, steerable } = details;
  const launch = `${run.id} ${run.started}`;
  const unanswered = () => {
    const sent = lastSent.value[launch];
    return sent && answers.length <= sent.answers ? sent : undefined;
  };
  const isWaiting = () => !!unanswered() && !unanswered()?.error;
  const send = (action: string, value: number | null = null) => {
    if (isWaiting()) return;
    const sent = { order: `${action} ${value ?? ""}`.trim(), answers: answers.length };
    const note = (latest: Sent) => {
      lastSent.value = { ...lastSent.value, [launch]: latest };
    };
    note(sent);
    ask(`control?${new URLSearchParams({ run: run.name, id: run.id })}`, {
      method: "POST",
      headers: { "Content-Type": "application/json" },
      body: JSON.stringify({ action, value }),
    }).catch((error: Error) => note({ ...sent, error: error.message }));
  };
  const stop = () => confirm(`Save a checkpoint of ${run.name}, and stop it?`) && send("stop");

  const pending = unanswered();
  if (!steerable && !answers.length && !pending) return null;
  return (
    <section class="steering" aria-label="Steering">
      <h2>Steering</h2>
      {steerable && index.value?.can_steer && (
        <fieldset disabled={isWaiting()} onClickCapture={ignoreSecondClick}>
          <legend>Orders go to {run.name}.</legend>
          <button type="button" onClick={() => send("surface")}>
            Draw a surface now
          </button>
          <Amount label="Sample every" initial={10} onSend={(n) => send("sample-every", n)} />
          <Amount label="Multiply the LR by" initial={0.5} onSend={(n) => send("scale-lr", n)} />
          <button type="button" onClick={stop}>
            Save and stop
          </button>
        </fieldset>
      )}
      {steerable && !index.value?.can_steer && (
        <p>
          Use <code>trl-lens control</code>, or start TensorBoard with{" "}
          <code>--trl_lens_allow_control</code>.
        </p>
      )}
      <div role="status">
        {pending && (
          <p class={isWaiting() && steerable ? "" : "refused"}>{progressOf(pending, steerable)}</p>
        )}
        {answers
          .slice(-ANSWERS_SHOWN)
          .reverse()
          .map(({ step, obeyed, detail }) => (
            <p key={`${step} ${detail}`} class={obeyed ? "" : "refused"}>
              {obeyed ? "Done" : "Refused"} at step {step.toLocaleString("en")}: {detail}
            </p>
          ))}
      </div>
    </section>
  );
}

/** A fast run can answer between the two clicks of a double click. */
function ignoreSecondClick(event: MouseEvent): void {
  if (event.detail > 1) event.stopPropagation();
}

function progressOf({ order, error }: Sent, isListening: boolean): string {
  if (error) return `'${order}' was not sent. ${error}`;
  if (!isListening) return `The run ended before it took '${order}'.`;
  return `Waiting for the run to take '${order}', after its next step.`;
}

function Amount(props: { label: string; initial: number; onSend(value: number): void }) {
  const input = useRef<HTMLInputElement>(null);
  return (
    <div class="pair">
      <button type="button" onClick={() => props.onSend(input.current?.valueAsNumber || 0)}>
        {props.label}
      </button>
      <input
        ref={input}
        type="number"
        step="any"
        aria-label={props.label}
        defaultValue={props.initial}
      />
    </div>
  );
}
