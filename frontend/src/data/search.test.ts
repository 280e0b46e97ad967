import { expect, test } from "vitest";
import { matches } from "./search";
import type { Listing } from "./wire";

const run = { name: "sweep/wd=0.1", settings: { lr: "0.001", bf16: "True" } } as unknown as Listing;

test.each([
  ["", true],
  ["SWEEP lr=1e-3 bf16=true", true],
  ["wd=0.1", true],
  ["sweep lr=0.01", false],
  ["constructor=1", false],
])("%j matches: %s", (search, expected) => {
  expect(matches(run, search)).toBe(expected);
});
