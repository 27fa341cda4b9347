// The page's data, as data.rs writes it, and the reader's current selection.

/**
 * @typedef {{ name: string, place: string, source: string | null }} Frame
 * @typedef {{ kind: string, alarm: boolean, summary: string, next: string, frames: Frame[] }} Finding
 * @typedef {{ label: string, group: string, from: number, to: number, exited: boolean, is_thread: boolean }} Lane
 * @typedef {{ name: string, blocks: number, bytes: number, leaked: number }} TypeRow
 * @typedef {{ name: string, meaning: string, unit: string, has_blocks: boolean, estimated: boolean, rows: number[], changes: number[] | null }} Table
 * @typedef {{ label: string, heading: string, trust: string[], findings: Finding[], view: string, resident: [number, number][],
 *   heap: [number, number][], threads: Lane[], views: Table[], crossings: number[], types: TypeRow[] }} ProcessData
 * @typedef {{ version: string, started: number, since: number, until: number, summarized: number, is_snapshot: boolean, notes: string[], unit: string,
 *   names: string[], nodes: number[], processes: ProcessData[] }} Page
 * @typedef {{ label: string, members: Set<number> }} Threads
 * @typedef {[number, number]} Span A time range in seconds, which excludes its start and includes its end.
 * @typedef {{ subject: ProcessData, view: string, unit: string, threads: Threads | null, freers: Threads | null, range: Span | null }} Choice
 * @typedef {(thread: number, node: number, value: number, freer: number) => void} Visitor
 */

const CROSS_THREAD = "cross-thread";

/** @param {string} packed @returns {Promise<Page>} */
function unpack(packed) {
  const text = atob(packed);
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

/** @param {Span | null} range @param {number} milliseconds */
function within(range, milliseconds) {
  return !range || (milliseconds > range[0] * 1000 && milliseconds <= range[1] * 1000);
}

/** Whether the table can be restricted to a time range. @param {Table} table */
function hasHistory(table) {
  return table.changes !== null || table.name === CROSS_THREAD;
}

/** @param {ProcessData} subject @param {Span | null} range @param {Visitor} visit */
function eachCrossThreadFree({ crossings }, range, visit) {
  for (let at = 0; at < crossings.length; at += 5) {
    if (within(range, crossings[at])) visit(crossings[at + 1], crossings[at + 2], crossings[at + 4], crossings[at + 3]);
  }
}

/**
 * Visits the value of each thread and stack. With a time range, the value is the growth within the range.
 * @param {Table} table @param {string} unit @param {Span | null} range @param {Visitor} visit
 */
function eachRow({ rows, changes, has_blocks }, unit, range, visit) {
  const gains = range && changes && new Float64Array(rows.length / 4);
  for (let at = 0; gains && at < changes.length; at += 3) {
    if (within(range, changes[at])) gains[changes[at + 1]] += changes[at + 2];
  }
  const column = unit === "blocks" && has_blocks ? 3 : 2;
  for (let at = 0; at < rows.length; at += 4) {
    const value = gains ? gains[at / 4] : rows[at + column];
    if (value !== 0) visit(rows[at], rows[at + 1], value, -1);
  }
}

/** @param {Choice} choice */
function tableOf({ subject, view }) {
  return subject.views.find((it) => it.name === view) ?? subject.views[0];
}

/** Visits the rows of the selected view, for all threads. @param {Choice} choice @param {Visitor} visit */
function eachChosen(choice, visit) {
  const { subject, range, freers } = choice;
  if (choice.view === CROSS_THREAD && (range || freers)) {
    eachCrossThreadFree(subject, range, (thread, node, bytes, freer) => {
      if (!freers || freers.members.has(freer)) visit(thread, node, bytes, freer);
    });
  } else {
    eachRow(tableOf(choice), choice.unit, range, visit);
  }
}

/**
 * Groups the threads whose names differ only in a trailing number.
 * @param {ProcessData} subject @param {Iterable<number>} threads @returns {Threads[]}
 */
function groupsOf(subject, threads) {
  /** @type {Map<string, number[]>} */
  const groups = new Map();
  for (const thread of threads) {
    const { group } = subject.threads[thread];
    if (!groups.get(group)?.push(thread)) groups.set(group, [thread]);
  }
  return [...groups].map(([name, members]) => ({
    label: members.length > 1 ? `${name}* (${members.length.toLocaleString("en")} threads)` : subject.threads[members[0]].label,
    members: new Set(members),
  }));
}

/** @param {ProcessData} subject @param {number} thread @returns {Threads} */
function singleThread(subject, thread) {
  return { label: subject.threads[thread].label, members: new Set([thread]) };
}
