import { useRef, useState } from "preact/hooks";
import { ask } from "../data/http";

export function Steering({ run, allowed }: { run: string; allowed: boolean }) {
  const [answer, setAnswer] = useState("");
  const send = (action: string, value: number | null = null) =>
    ask<string>(`control?${new URLSearchParams({ run })}`, {
      method: "POST",
      headers: { "Content-Type": "application/json" },
      body: JSON.stringify({ action, value }),
    }).then(setAnswer, (error: Error) => setAnswer(error.message));
  const stop = () => confirm(`Save a checkpoint of ${run}, and stop it?`) && send("stop");

  return (
    <section class="steering" aria-label="Steering">
      <h2>Steering</h2>
      {allowed ? (
        <>
          <button type="button" onClick={() => send("surface")}>
            Draw a surface now
          </button>
          <Amount label="Sample every" initial={10} onSend={(n) => send("sample-every", n)} />
          <Amount label="Scale the rate by" initial={0.5} onSend={(n) => send("scale-lr", n)} />
          <button type="button" onClick={stop}>
            Save and stop
          </button>
          <p role="status">{answer}</p>
        </>
      ) : (
        <p>
          Use <code>trl-lens control</code>, or start TensorBoard with{" "}
          <code>--trl_lens_allow_control</code>.
        </p>
      )}
    </section>
  );
}

function Amount(props: { label: string; initial: number; onSend(value: number): void }) {
  const input = useRef<HTMLInputElement>(null);
  return (
    <div class="pair">
      <button type="button" onClick={() => props.onSend(input.current?.valueAsNumber ?? 0)}>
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
