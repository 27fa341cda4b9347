// The page's data, as data.rs writes it, and what the reader has chosen of it.

/**
 * @typedef {{ kind: string, alarm: boolean, summary: string, next: string, frames: [string, string, string | null][] }} Finding
 * @typedef {{ label: string, group: string, from: number, to: number, exited: boolean }} Lane
 * @typedef {{ name: string, meaning: string, unit: string, has_blocks: boolean, estimated: boolean, rows: number[], changes: number[] | null }} Table
 * @typedef {{ label: string, heading: string, trust: string[], findings: Finding[], view: string, resident: [number, number][],
 *   heap: [number, number][], threads: Lane[], views: Table[], crossings: number[] }} Subject
 * @typedef {{ version: string, started: number, since: number, until: number, summarized: number, notes: string[], unit: string,
 *   names: string[], nodes: number[], processes: Subject[] }} Page
 * @typedef {{ label: string, members: Set<number> }} Threads
 * @typedef {[number, number]} Span Seconds, without its start and with its end.
 * @typedef {{ subject: Subject, view: string, unit: string, threads: Threads | null, freers: Threads | null, range: Span | null }} Choice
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

/** Whether a range can be taken of it. @param {Table} table */
function hasCourse(table) {
  return table.changes !== null || table.name === CROSS_THREAD;
}

/** @param {Subject} subject @param {Span | null} range @param {Visitor} visit */
function eachCrossing({ crossings }, range, visit) {
  for (let at = 0; at < crossings.length; at += 5) {
    if (within(range, crossings[at])) visit(crossings[at + 1], crossings[at + 2], crossings[at + 4], crossings[at + 3]);
  }
}

/**
 * Visits what each thread has from each stack. In a range, that is what it gained.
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

/** The chosen view, of all threads. @param {Choice} choice @param {Visitor} visit */
function eachChosen(choice, visit) {
  const { subject, range, freers } = choice;
  if (choice.view === CROSS_THREAD && (range || freers)) {
    eachCrossing(subject, range, (thread, node, bytes, freer) => {
      if (!freers || freers.members.has(freer)) visit(thread, node, bytes, freer);
    });
  } else {
    eachRow(tableOf(choice), choice.unit, range, visit);
  }
}

/**
 * The threads that share a name apart from its number, for each such name.
 * @param {Subject} subject @param {Iterable<number>} threads @returns {Threads[]}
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

/** @param {Subject} subject @param {number} thread @returns {Threads} */
function alone(subject, thread) {
  return { label: subject.threads[thread].label, members: new Set([thread]) };
}
