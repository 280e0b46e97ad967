import { expect, test } from "vitest";
import { smoothed } from "./smoothing";

test("it is the weighted mean that a plain double loop gives, and a gap stays a gap", () => {
  const values = [3, 1, null, 4, 1, 5, 9, null];
  const result = smoothed(values, 0.7);
  values.forEach((own, at) => {
    const weights = values.map((value, other) =>
      value === null ? 0 : 0.7 ** Math.abs(at - other),
    );
    const sum = weights.reduce((total, weight, other) => total + weight * (values[other] ?? 0), 0);
    if (own === null) expect(result[at]).toBeNull();
    else expect(result[at]).toBeCloseTo(sum / weights.reduce((a, b) => a + b), 10);
  });
});
