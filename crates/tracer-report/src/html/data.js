// The page's data, as the Rust files beside this one write it, and the figures for the reader's selection.

/**
 * @typedef {{ name: string, full_name?: string, at: string, is_start_up: boolean, is_set_aside: boolean }} Frame
 * @typedef {{ kind: string, alarm: boolean, summary: string, next: string, frames: [Frame, string | null][] }} Finding
 * @typedef {{ id: number, label: string, group: string, from: number, to: number, exited: boolean, is_shown: boolean }} Lane
 * @typedef {{ name: string, full_name: string, blocks: number, bytes: number, leaked: number, parent: number | null }} HeapPart
 * @typedef {{ name: string, title: string, unit: string, has_blocks: boolean, estimated: boolean, mean: number, unknown: string | null,
 *   rows: number[], spread: number[], changes: number[] | null, of_exited: boolean }} Table
 * @typedef {{ leaked: number[], reachable: number[], doubt: string | null, types: HeapPart[], more_types: number, holders: HeapPart[] }} Contents
 * @typedef {[number, number]} Span A time range in milliseconds, which excludes its start and includes its end.
 * @typedef {{ id: number, label: string, heading: string, trust: string[], findings: Finding[], view: string, nothing: string,
 *   resident: [number, number][], heap: [number, number][], heap_label: string, heap_ended: number | null, threads: Lane[], buckets: Span[],
 *   views: Table[], crossings: number[], inspection: Contents | null }} ProcessData
 * @typedef {{ started: number, since: number, until: number, summarized: number, is_snapshot: boolean, groups_threads: boolean,
 *   notes: string[], unit: string, stacks: { frames: Frame[], nodes: number[] }, processes: ProcessData[] }} Page
 * @typedef {{ label: string, members: Set<number> }} Threads
 * @typedef {{ subject: ProcessData, view: string, unit: string, threads: Threads | null, freers: Threads | null, range: Span | null,
 *   search: string, inverted: boolean, zoom: string[] }} Choice
 * @typedef {(thread: number, node: number, value: number, freerOrRow: number) => void} Visitor
 */

const CROSS_THREAD = "cross-thread";
/** The part of a choice that narrows nothing down. */
const EVERYTHING = { threads: null, freers: null, range: null, search: "", zoom: [] };

/** @param {string} packed @returns {Promise<Page>} */
function unpack(packed) {
  const text = atob(packed);
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

/** The first bucket of a range, and the one after its last. @param {ProcessData} subject @param {Span | null} range */
function bucketsIn({ buckets }, range) {
  const endingBy = (/** @type {number} */ time) => buckets.filter(([, end]) => end <= time).length;
  return range ? [range[0] > 0 ? endingBy(range[0]) : 0, endingBy(range[1])] : [0, buckets.length];
}

/** Widens a range until it cuts through no bucket. @param {ProcessData} subject @param {Span} range @returns {Span} */
function widened({ buckets }, [from, to]) {
  const around = (/** @type {number} */ time) => buckets.find(([start, end]) => start < time && time < end);
  return [around(from)?.[0] ?? from, around(to)?.[1] ?? to];
}

/** Whether the table can be restricted to a time range. @param {Table} table */
function hasHistory(table) {
  return table.changes !== null || table.name === CROSS_THREAD;
}

/** @param {ProcessData} subject @param {Span | null} range @param {Visitor} visit */
function eachCrossThreadFree(subject, range, visit) {
  const [{ crossings }, [first, end]] = [subject, bucketsIn(subject, range)];
  for (let at = 0; at < crossings.length; at += 5) {
    if (crossings[at] >= first && crossings[at] < end) visit(crossings[at + 1], crossings[at + 2], crossings[at + 4], crossings[at + 3]);
  }
}

/**
 * Each row's bytes from a range, as `--since` and `--until` count them.
 * @param {ProcessData} subject @param {Table} table @param {number[]} changes @param {Span} range
 */
function bytesFrom(subject, { rows, of_exited }, changes, range) {
  const [first, end] = bucketsIn(subject, range);
  const [live, later] = [new Float64Array(rows.length / 4), new Float64Array(rows.length / 4)];
  for (let at = 0; at < changes.length; at += 4) {
    const [bucket, row, sum] = [changes[at], changes[at + 1], changes[at + 2]];
    if (bucket >= end) later[row] += sum;
    else if (bucket >= first) live[row] = Math.max(changes[at + 3], live[row] + sum);
  }
  if (!of_exited) return live;
  return live.map((bytes, row) => (subject.threads[rows[4 * row]].to <= range[1] ? Math.max(bytes + Math.min(later[row], 0), 0) : 0));
}

/** Visits the value of each thread and stack. @param {Choice} choice @param {Table} table @param {string} unit @param {Visitor} visit */
function eachRow({ subject, range }, table, unit, visit) {
  const { rows, changes, has_blocks } = table;
  const inRange = range && changes && bytesFrom(subject, table, changes, range);
  const column = unit === "blocks" && has_blocks ? 3 : 2;
  for (let row = 0; row < rows.length / 4; row++) {
    const value = inRange ? inRange[row] : rows[4 * row + column];
    if (value !== 0) visit(rows[4 * row], rows[4 * row + 1], value, row);
  }
}

/** @param {ProcessData} subject @param {string} view */
function tableNamed(subject, view) {
  return subject.views.find((it) => it.name === view);
}

/** @param {Choice} choice */
function tableOf({ subject, view }) {
  return tableNamed(subject, view) ?? subject.views[0];
}

/** Whether the figures come from the history, which has only bytes and no intervals. @param {Choice} choice */
function isFromHistory(choice) {
  return Boolean(choice.freers || (choice.range && hasHistory(tableOf(choice))));
}

/** Visits the rows of the selected view, for all threads. @param {Choice} choice @param {Visitor} visit */
function eachChosen(choice, visit) {
  const { subject, range, freers } = choice;
  if (choice.view === CROSS_THREAD && isFromHistory(choice)) {
    eachCrossThreadFree(subject, range, (thread, node, bytes, freer) => {
      if (!freers || freers.members.has(freer)) visit(thread, node, bytes, freer);
    });
  } else {
    eachRow(choice, tableOf(choice), choice.unit, visit);
  }
}

/** @param {ProcessData} subject @param {number[]} members @returns {Threads} */
function threadsOf(subject, members) {
  const { label, group } = subject.threads[members[0]];
  const count = `${members.length.toLocaleString("en")} threads`;
  const several = members.every((it) => subject.threads[it].group === group) ? `${group}* (${count})` : count;
  return { label: members.length > 1 ? several : label, members: new Set(members) };
}

/** @param {Threads | null} one @param {Threads} other */
function areSame(one, other) {
  return one?.members.size === other.members.size && [...one.members].every((it) => other.members.has(it));
}

/**
 * Groups threads, by default those whose names differ only in a trailing number.
 * @param {ProcessData} subject @param {Iterable<number>} threads @param {(lane: Lane) => string} keyOf
 */
function groupsOf(subject, threads, keyOf = (lane) => lane.group) {
  /** @type {Map<string, number[]>} */
  const groups = new Map();
  for (const thread of threads) {
    const key = keyOf(subject.threads[thread]);
    if (!groups.get(key)?.push(thread)) groups.set(key, [thread]);
  }
  return [...groups.values()].map((members) => threadsOf(subject, members));
}
