declare module "*.css" {
  const text: string;
  export default text;
}

// plotly.js has no types for its parts. charts/plotly.ts states the little that is used.
declare module "plotly.js/lib/*" {
  const part: unknown;
  export default part;
}
