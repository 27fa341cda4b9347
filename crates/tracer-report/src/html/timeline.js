// Resident memory and the live heap over time, drawn by uPlot. Dragging selects a range.

/**
 * Samples a series at each of `times`. The value moves linearly to each point during the `ramp` before that point.
 * @param {[number, number][]} points @param {number[]} times @param {(time: number) => number} ramp
 */
function levelsAt(points, times, ramp) {
  let next = 0;
  return times.map((time) => {
    while (next < points.length && points[next][0] <= time) next++;
    if (next === 0 || next === points.length) return next ? points[next - 1][1] : null;
    const [[then, was], [soon, will]] = [points[next - 1], points[next]];
    return will - (will - was) * Math.min(1, (soon - time) / Math.min(soon - then, ramp(soon)));
  });
}

/** The heap has a point for each tick in which it changed. @param {number} time */
function tickLength(time) {
  return Math.min(Math.max(time / 8, 0.025), 1);
}

class Timeline {
  /** @type {uPlot | null} */ chart = null;

  /** @param {Page} page @param {(range: Span | null) => void} select */
  constructor(page, select) {
    this.page = page;
    this.select = select;
    const typed = () => {
      const [from, to] = [field("from").valueAsNumber, field("to").valueAsNumber];
      if (from < to) select(from <= page.since && to >= page.until ? null : [from, to]);
    };
    ["from", "to"].forEach((id) => part(id).addEventListener("change", typed));
    part("whole").addEventListener("click", () => select(null));
  }

  /** @param {ProcessData} subject */
  draw(subject) {
    const { since, until, is_snapshot } = this.page;
    if (is_snapshot) return;
    const colour = (/** @type {string} */ name) => getComputedStyle(document.documentElement).getPropertyValue(name);
    const times = [...new Set([...subject.resident, ...subject.heap].map((it) => it[0]))].sort((a, b) => a - b);
    const axis = { stroke: colour("--quiet"), grid: { stroke: colour("--line"), width: 1 }, ticks: { show: false } };
    /** @type {(label: string, name: string, points: [number, number][], about: string) => uPlot.Series} */
    const series = (label, name, points, about) => ({
      label,
      stroke: colour(name),
      fill: `${colour(name)}1f`,
      width: 2,
      points: { show: times.length < 3 },
      show: points.length > 0,
      value: (_, bytes) => (points.length ? about + size(bytes ?? points[points.length - 1][1]) : "not traced"),
    });
    const estimated = subject.views.some((it) => it.estimated);
    this.chart?.destroy();
    this.chart = new uPlot(
      {
        width: part("timeline").clientWidth,
        height: 190,
        padding: [8, 24, 0, 0],
        scales: { x: { time: false, range: [since, until] }, y: { range: (_, __, most) => [0, (most || 1) * 1.08] } },
        axes: [
          { ...axis, size: 28, space: 90, values: (_, ticks) => ticks.map(duration) },
          { ...axis, size: 76, incrs: Array.from({ length: 50 }, (_, power) => 2 ** power), values: (_, ticks) => ticks.map((it) => size(it).replace(/\.0+ /, " ")) },
        ],
        series: [
          { label: "At", value: (_, time) => (time === null ? "the end" : duration(time)) },
          series("Resident", "--resident", subject.resident, ""),
          series("Live heap", "--heap", subject.heap, estimated ? "~" : ""),
        ],
        cursor: { y: false, drag: { x: true, setScale: false, dist: 4 }, bind: { dblclick: () => () => (this.select(null), null) } },
        hooks: { setSelect: [(chart) => this.dragged(chart)] },
      },
      [times, levelsAt(subject.resident, times, () => Infinity), levelsAt(subject.heap, times, tickLength)],
      part("timeline"),
    );
  }

  /** @param {uPlot} chart */
  dragged(chart) {
    const { left, width } = chart.select;
    const [from, to] = [left, left + width].map((place) => Number(chart.posToVal(place, "x").toFixed(3)));
    this.select(from < to ? [from, to] : null);
  }

  /** @param {Span | null} range */
  mark(range) {
    const { page, chart } = this;
    const [from, to] = range ?? [page.since, page.until];
    [field("from").value, field("to").value] = [String(from), String(to)];
    field("whole").disabled = !range;
    const coarse = range && from < page.summarized;
    const hint = coarse ? `Up to ${duration(page.summarized)} there is only a summary.` : "Drag to see what grew in a range.";
    part("range-hint").textContent = range && !coarse ? "" : hint;
    // The chart has no size until the current task has finished.
    queueMicrotask(() => {
      const place = (/** @type {number} */ time) => chart?.valToPos(Math.min(Math.max(time, page.since), page.until), "x") ?? 0;
      chart?.setSelect({ left: place(from), width: range ? place(to) - place(from) : 0, top: 0, height: chart.over.clientHeight }, false);
    });
  }
}
