import type { Signal } from "@preact/signals";

interface SelectProps {
  label: string;
  field: Signal<string>;
  options: string[];
}

/** The empty option stands for all. */
export function Select({ label, field, options }: SelectProps) {
  // A choice that was made for another run stays in the list, so that it can be seen and undone.
  const all = [...new Set([...options, field.value])];
  return (
    <label class="field">
      {label}
      <select
        value={field.value}
        onChange={(event) => {
          field.value = event.currentTarget.value;
        }}
      >
        {all.map((option) => (
          <option key={option} value={option}>
            {option || "all"}
          </option>
        ))}
      </select>
    </label>
  );
}

interface CountProps {
  label: string;
  field: Signal<number | null>;
  placeholder: number;
}

/** A whole number from 0, or nothing. */
export function Count({ label, field, placeholder }: CountProps) {
  return (
    <input
      // Unlike `value`, this leaves what is being typed alone when a live run redraws the page.
      ref={(input) => {
        if (input && input !== document.activeElement) input.value = String(field.value ?? "");
      }}
      type="number"
      min={0}
      aria-label={label}
      data-value={field.value}
      placeholder={String(placeholder)}
      onChange={({ currentTarget: { valueAsNumber } }) => {
        const count = Math.max(Math.round(valueAsNumber), 0);
        field.value = Number.isSafeInteger(count) ? count : null;
      }}
    />
  );
}
