import { index, trouble } from "../data/store";

export function Welcome() {
  if (trouble.value) {
    return (
      <p class="welcome" role="alert">
        {trouble.value}
      </p>
    );
  }
  if (!index.value || index.value.loading) {
    return (
      <p class="welcome">
        Reading the runs… <progress value={index.value?.progress ?? 0} />
      </p>
    );
  }
  return (
    <div class="welcome">
      <h1>No runs yet</h1>
      {index.value.notes.map((note) => (
        <p key={note}>{note}</p>
      ))}
      <p>Add trl_lens to report_to, and the run appears here after its first step:</p>
      <pre>SFTConfig(..., report_to=["tensorboard", "trl_lens"])</pre>
      <p>
        Or try <code>trl-lens demo</code>.
      </p>
    </div>
  );
}
