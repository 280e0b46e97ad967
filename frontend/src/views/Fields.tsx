import type { Signal } from "@preact/signals";
import { useLayoutEffect, useRef } from "preact/hooks";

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
  most?: number;
}

/** A whole number from 0, or nothing. */
export function Count({ label, field, placeholder, most = Number.MAX_SAFE_INTEGER }: CountProps) {
  const input = useRef<HTMLInputElement>(null);
  const show = () => {
    if (input.current) input.current.value = String(field.value ?? "");
  };
  // Unlike a `value`, this leaves what is being typed alone when a live run redraws the page.
  useLayoutEffect(show, [field.value]);
  return (
    <input
      ref={input}
      type="number"
      min={0}
      aria-label={label}
      placeholder={String(placeholder)}
      onChange={({ currentTarget: { valueAsNumber } }) => {
        const count = Math.min(Math.max(Math.round(valueAsNumber), 0), most);
        field.value = Number.isNaN(count) ? null : count;
        show();
      }}
    />
  );
}
