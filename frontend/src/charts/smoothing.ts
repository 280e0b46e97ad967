import type { Value } from "./figure";

/** A mean with weights that fall by `weight` a point, both ways, so that it does not lag. */
export function smoothed(values: Value[], weight: number): Value[] {
  const sweep = (items: Value[]) => {
    let [sum, mass] = [0, 0];
    return items.map((value) => {
      sum = sum * weight + (value ?? 0);
      mass = mass * weight + (value === null ? 0 : 1);
      return { sum, mass };
    });
  };
  const before = sweep(values);
  const after = sweep(values.toReversed()).reverse();
  return values.map((value, at) => {
    const [left, right] = [before[at], after[at]];
    if (value === null || !left || !right) return null;
    return (left.sum + right.sum - value) / (left.mass + right.mass - 1);
  });
}
