// What the page uses of the libraries that it carries.

import "uplot";

interface Chart {
  width(pixels: number): Chart;
  height(): number;
  cellHeight(pixels: number): Chart;
  inverted(rootOnTop: boolean): Chart;
  transitionDuration(milliseconds: number): Chart;
  setLabelHandler(label: (frame: Placed) => string): Chart;
  setColorMapper(colour: (frame: Placed) => string): Chart;
  onHover(listener: (frame: Placed) => void): Chart;
  onClick(listener: (frame: Placed) => void): Chart;
}

interface Picked {
  datum(): unknown;
  datum(tree: Drawn): Picked;
  call(chart: Chart): void;
}

declare global {
  function flamegraph(): Chart;
  const d3: { select(element: Element): Picked };
}
