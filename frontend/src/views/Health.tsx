/** What the dashboard says of a run in words. */
import { lastStep } from "../data/selection";
import type { Details, Finding, Verdict } from "../data/wire";
import { NO_FILTERS, navigate, state } from "../state";

// A finding opens with this many steps on either side, so that each step has a column of its own.
const STEPS_AROUND = 150;

export function VerdictBox({ verdict: { state: health, message, fix } }: { verdict: Verdict }) {
  return (
    <section class={`verdict ${health}`} aria-label="Verdict">
      <span class="severity">{health}</span>
      <span class="words">
        <strong>{message}</strong>
        {fix && <span class="fix">{fix}</span>}
      </span>
    </section>
  );
}

export function Tiles({ run }: { run: Details }) {
  return (
    <dl class="tiles">
      {run.tiles.map(({ label, value, remark }) => (
        <div key={label}>
          <dt>{label}</dt>
          <dd class="value">{value}</dd>
          <dd>{remark}</dd>
        </div>
      ))}
    </dl>
  );
}

export function Findings({ findings, advice }: { findings: Finding[]; advice?: string }) {
  if (!findings.length && !advice) return null;
  return (
    <section class="findings" aria-label="Findings">
      {findings.map((finding) => (
        <button
          type="button"
          key={JSON.stringify(finding)}
          class={finding.severity}
          onClick={() => open(finding)}
        >
          <span class="severity">{finding.severity}</span>
          <span class="words">
            <strong>{finding.message}</strong> {finding.evidence}
            {finding.fix && <span class="fix">{finding.fix}</span>}
          </span>
          <span class="place">
            {finding.rule} · step {finding.step.toLocaleString("en")} →
            <code>
              {finding.module}
              {finding.head && `, head ${finding.head}`}
            </code>
          </span>
        </button>
      ))}
      {advice && <p>{advice}</p>}
    </section>
  );
}

/** The recorded gaps, and the views that have no tab because the run has nothing for them. */
export function Gaps({ run }: { run: Details }) {
  const views = run.views.filter((view) => !view.cards.length);
  const rows = [
    ...run.gaps.map(({ step, what, reason }) => [
      what,
      `step ${step.toLocaleString("en")}`,
      reason,
    ]),
    ...views.map(({ title, absent }) => [title, "no view", absent[0]?.reason]),
  ];
  if (!rows.length) return null;
  return (
    <section class="sheet" aria-label="Not measured">
      <h2>Not measured</h2>
      <table>
        <tbody>
          {rows.map(([what, when, reason]) => (
            <tr key={`${what} ${reason}`}>
              <th scope="row">{what}</th>
              <td>{when}</td>
              <td class="prose">{reason}</td>
            </tr>
          ))}
        </tbody>
      </table>
    </section>
  );
}

function open({ view, chart, step, block, head }: Finding): void {
  const far = lastStep.value > 2 * STEPS_AROUND;
  const first = Math.max(step - STEPS_AROUND, 0);
  const last = Math.min(step + STEPS_AROUND, lastStep.value);
  const range = far ? { first, last } : { first: null, last: null };
  const choices = { ...state.choices.value, block, head };
  navigate({ view, step, ...range, ...NO_FILTERS, choices }, chart);
}
