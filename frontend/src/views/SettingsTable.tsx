import { compared } from "../data/selection";
import { colourOf } from "../data/store";

export function SettingsTable() {
  const runs = compared.value;
  const names = [...new Set(runs.flatMap((run) => Object.keys(run.settings)))]
    .filter((name) => new Set(runs.flatMap((run) => run.settings[name] ?? [])).size > 1)
    .sort();
  if (runs.length < 2) return null;
  return (
    <section class="sheet settings" aria-label="Settings that differ">
      <h2>Settings that differ</h2>
      {!names.length && <p>The runs agree in every setting that more than one of them recorded.</p>}
      {names.length > 0 && (
        <table>
          <thead>
            <tr>
              <td />
              {runs.map(({ name }) => (
                <th scope="col" key={name}>
                  <span class="swatch" style={{ background: colourOf(name) }} /> {name}
                </th>
              ))}
            </tr>
          </thead>
          <tbody>
            {names.map((name) => (
              <tr key={name}>
                <th scope="row">{name}</th>
                {runs.map((run) => (
                  <td key={run.name}>{run.settings[name] ?? "not recorded"}</td>
                ))}
              </tr>
            ))}
          </tbody>
        </table>
      )}
    </section>
  );
}
