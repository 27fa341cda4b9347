// Resident memory and the live heap over time, drawn by uPlot. Dragging selects a range.

/** The distances between the labels of the time axis, in milliseconds. */
const TIME_STEPS = [
  ...[1, 10, 100, 1000].flatMap((unit) => [unit, 2 * unit, 5 * unit]),
  ...[10, 15, 30].map((seconds) => seconds * 1000),
  ...[1, 2, 5, 10, 15, 30].map((minutes) => minutes * 60_000),
  ...[1, 2, 3, 6, 12, 24, 48, 120, 240, 720, 2400, 7200].map((hours) => hours * 3_600_000),
];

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
  return Math.min(Math.max(time / 8, 25), 1000);
}

/** Makes a range valid, and says what that changed. @param {Page} page @param {ProcessData} subject @param {Span | null} asked @returns {[Span | null, string]} */
function corrected({ since, until, is_snapshot }, subject, asked) {
  if (!asked || is_snapshot) return [null, ""];
  const [from, to] = [Math.min(...asked), Math.max(...asked)].map(Math.round);
  const [start, end] = [Math.max(from, since), Math.min(to, until)];
  const whole = `The trace runs from ${duration(since)} to ${duration(until)}`;
  if (!(start < end)) return [null, `${whole}, and that range has none of it.`];
  const range = widened(subject, [start, end]);
  const notes = [
    asked[0] > asked[1] && "The two times were swapped.",
    (start !== from || end !== to) && `${whole}, so the range was cut.`,
    (range[0] !== start || range[1] !== end) && "The range was widened to the nearest times with figures.",
  ];
  return [range[0] <= since && range[1] >= until ? null : range, notes.filter(Boolean).join(" ")];
}

class Timeline {
  /** @type {uPlot | null} */ chart = null;

  /** @param {Page} page @param {(range: Span | null) => void} select */
  constructor(page, select) {
    this.page = page;
    this.select = select;
    const typed = () => select([field("from").valueAsNumber * 1000, field("to").valueAsNumber * 1000]);
    // One time is often wrong until the other has been typed, so moving between the two selects nothing.
    part("times").addEventListener("focusout", ({ relatedTarget }) => {
      const isChanged = ["from", "to"].some((id) => field(id).value !== field(id).defaultValue);
      if (isChanged && !part("times").contains(/** @type {Node | null} */ (relatedTarget))) typed();
    });
    part("times").addEventListener("keydown", ({ key, target }) => {
      const needsEnd = target === part("from") && field("from").valueAsNumber >= field("to").valueAsNumber;
      if (key !== "Enter") return;
      if (needsEnd) part("to").focus();
      else typed();
    });
  }

  /** @param {ProcessData} subject */
  draw(subject) {
    const { since, until, is_snapshot } = this.page;
    if (is_snapshot) return;
    const colour = (/** @type {string} */ name) => getComputedStyle(document.documentElement).getPropertyValue(name);
    const times = [...new Set([since, until, ...[...subject.resident, ...subject.heap].map((it) => it[0])])].sort((a, b) => a - b);
    const ended = subject.threads.filter((it) => it.is_shown).reduce((last, it) => Math.max(last, it.to), subject.resident.at(-1)?.[0] ?? 0);
    const upTo = (/** @type {number} */ end, /** @type {(number | null)[]} */ levels) => levels.map((it, at) => (times[at] > end ? null : it));
    const resident = upTo(ended, levelsAt(subject.resident, times, () => Infinity));
    const heap = upTo(subject.heap_ended ?? Math.max(ended, subject.heap.at(-1)?.[0] ?? 0), levelsAt(subject.heap, times, tickLength));
    const axis = { stroke: colour("--quiet"), grid: { stroke: colour("--line"), width: 1 }, ticks: { show: false } };
    /** @type {(label: string, name: string, last: number | undefined, about: string, absent: string) => uPlot.Series} */
    const series = (label, name, last, about, absent) => ({
      label,
      stroke: colour(name),
      fill: `${colour(name)}1f`,
      width: 2,
      points: { show: times.length < 5 },
      value: (_, bytes, __, cursor) => {
        const shown = cursor === null ? last : bytes;
        return typeof shown === "number" ? about + size(shown) : absent;
      },
    });
    const lastOfHeap = subject.heap_ended === null ? subject.heap.at(-1)?.[1] : undefined;
    this.chart?.destroy();
    this.chart = new uPlot(
      {
        width: part("timeline").clientWidth,
        height: 190,
        padding: [8, 24, 0, 0],
        scales: { x: { time: false, range: [since, until] }, y: { range: (_, __, most) => [0, (most || 1) * 1.08] } },
        axes: [
          { ...axis, size: 28, space: 84, incrs: TIME_STEPS, values: (_, ticks) => this.timeLabels(ticks) },
          { ...axis, size: 76, incrs: Array.from({ length: 50 }, (_, power) => 2 ** power), values: (_, ticks) => ticks.map((it) => size(it).replace(/\.0+ /, " ")) },
        ],
        series: [
          { label: "At", value: (_, time) => (time === null ? "the end" : duration(time)) },
          series("Resident", "--resident", subject.resident.at(-1)?.[1], "", "not measured"),
          series(subject.heap_label, "--heap", lastOfHeap, tableNamed(subject, "live")?.estimated ? "~" : "", "not traced"),
        ],
        cursor: { y: false, drag: { x: true, setScale: false, dist: 4 }, bind: { dblclick: () => () => (this.select(null), null) } },
        hooks: { setSelect: [(chart) => this.dragged(chart)] },
      },
      [times, resident, heap],
      part("timeline"),
    );
  }

  /** The canvas has no text, so a screen reader gets the labels too. @param {number[]} ticks */
  timeLabels(ticks) {
    const labels = ticks.map((it) => (it ? duration(it) : "0"));
    part("timeline").ariaLabel = `Resident memory and the live heap, over ${labels.join(", ")}`;
    return labels;
  }

  /** @param {uPlot} chart */
  dragged(chart) {
    const { left, width } = chart.select;
    const [from, to] = [left, left + width].map((place) => chart.posToVal(place, "x"));
    this.select(from < to ? [from, to] : null);
  }

  /** @param {Span | null} range @param {string} note What was corrected in the range. */
  mark(range, note) {
    const { page, chart } = this;
    const [from, to] = range ?? [page.since, page.until];
    for (const [id, time] of Object.entries({ from, to })) field(id).value = field(id).defaultValue = String(time / 1000);
    const coarse = range && from < page.summarized ? ` Up to ${duration(page.summarized)} there is only a summary.` : "";
    part("range-hint").textContent = note + coarse || (range ? "" : "Drag to see what grew in a range.");
    // The chart has no size until the current task has finished.
    queueMicrotask(() => {
      const place = (/** @type {number} */ time) => chart?.valToPos(time, "x") ?? 0;
      chart?.setSelect({ left: place(from), width: range ? place(to) - place(from) : 0, top: 0, height: chart.over.clientHeight }, false);
    });
  }
}
