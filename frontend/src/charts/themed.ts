import type { Axis, Layout } from "./figure";

const LIGHT = { text: "#4a5160", grid: "#e8eaee", paper: "#ffffff", tip: "#ffffff" };
const DARK = { text: "#b4bac6", grid: "#3a3f49", paper: "#24272e", tip: "#14161a" };

const FONT = "Roboto, system-ui, sans-serif";

export function themed(layout: Layout, dark: boolean): Layout {
  const colours = dark ? DARK : LIGHT;
  const axis = (given?: Axis): Axis => ({
    gridcolor: colours.grid,
    minorloglabels: "complete",
    // Measuring each label against the edge takes an eighth of a redraw, and the margins have room.
    ticklabeloverflow: "allow",
    ...given,
  });
  const { scene } = layout;
  const axes = scene
    ? {
        scene: {
          ...scene,
          xaxis: axis(scene.xaxis),
          yaxis: axis(scene.yaxis),
          zaxis: axis(scene.zaxis),
        },
      }
    : { xaxis: axis(layout.xaxis), yaxis: axis(layout.yaxis) };
  return {
    ...layout,
    ...axes,
    font: { family: FONT, size: 11, color: colours.text },
    paper_bgcolor: colours.paper,
    plot_bgcolor: colours.paper,
    hoverlabel: {
      bgcolor: colours.tip,
      namelength: 40,
      font: { family: FONT, color: colours.text },
    },
  };
}
