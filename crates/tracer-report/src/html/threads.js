// Draws each thread's lifetime as a lane, and the matrix of cross-thread frees.

const MAX_IN_MATRIX = 10;

/** Each thread's total in a view. @param {Choice} choice @param {string} view */
function byThread({ subject, range }, view) {
  const sums = new Float64Array(subject.threads.length);
  const table = subject.views.find((it) => it.name === view);
  if (table) eachRow(table, "bytes", range, (thread, _, bytes) => (sums[thread] += bytes));
  return sums;
}

/** @param {ProcessData} subject @param {number} bytes */
function heapSize(subject, bytes) {
  return (subject.views.some((it) => it.estimated) ? "~" : "") + size(bytes);
}

/** Draws the lanes, starting with the threads that hold the most memory. @param {Page} page @param {Choice} choice @param {number} most @param {(threads: Threads) => void} pick */
function drawLanes({ since, until }, choice, most, pick) {
  const { subject, range } = choice;
  const [live, outlived, stranded] = ["live", "outlived", "stranded"].map((view) => byThread(choice, view));
  const left = (/** @type {number} */ thread) => Math.max(outlived[thread], stranded[thread]);
  const ran = (/** @type {Lane} */ { from, to, is_thread }) => is_thread && (!range || (from <= range[1] && to >= range[0]));
  const threads = [...subject.threads.keys()].filter((thread) => ran(subject.threads[thread]));
  threads.sort((a, b) => left(b) - left(a) || live[b] - live[a] || a - b);
  const lanes = threads.slice(0, most).map((thread) => {
    const { label, from, to, exited } = subject.threads[thread];
    const life = make("span", { className: "life" });
    life.style.left = percent(Math.max(from - since, 0), until - since);
    life.style.width = percent(to - Math.max(from, since), until - since);
    const holds = live[thread] > 0 ? `${range ? "gained" : "holds"} ${heapSize(subject, live[thread])}` : exited ? "left nothing" : "";
    const amount = stranded[thread] > outlived[thread] ? `stranded ${size(stranded[thread])}` : `left ${heapSize(subject, left(thread))} behind`;
    return make(
      "button",
      {
        type: "button",
        className: `lane ${exited ? "exited" : ""} ${left(thread) > 0 ? "left" : ""}`,
        title: `${label}, from ${duration(from)} to ${exited ? `its exit at ${duration(to)}` : "the end"}`,
        ariaPressed: String(choice.threads?.members.has(thread) ?? false),
        onclick: () => pick(singleThread(subject, thread)),
      },
      make("span", {}, label),
      make("span", { className: "track" }, life),
      make("span", {}, left(thread) > 0 ? amount : holds),
    );
  });
  part("lanes").replaceChildren(...lanes);
  part("more").hidden = threads.length <= most;
  const exited = threads.filter((thread) => subject.threads[thread].exited).length;
  part("lanes-note").textContent =
    `${counted(threads.length, "thread")}${range ? " ran in the range" : ""}, ${exited.toLocaleString("en")} exited. Choose one to see its stacks.`;
}

/** The busiest threads, or their groups if they are many, and one entry for all others. @param {ProcessData} subject @param {Map<number, number>} bytes */
function matrixAxis(subject, bytes) {
  const all = bytes.size > MAX_IN_MATRIX ? groupsOf(subject, bytes.keys()) : [...bytes.keys()].map((it) => singleThread(subject, it));
  const sums = new Map(all.map((it) => [it, [...it.members].reduce((sum, thread) => sum + (bytes.get(thread) ?? 0), 0)]));
  all.sort((a, b) => (sums.get(b) ?? 0) - (sums.get(a) ?? 0));
  const others = all.splice(MAX_IN_MATRIX).flatMap((it) => [...it.members]);
  if (others.length) all.push({ label: counted(others.length, "other"), members: new Set(others) });
  return { all, placeOf: new Map(all.flatMap((it, place) => [...it.members].map((thread) => [thread, place]))) };
}

/** @param {Choice} choice @param {(threads: Threads, freers: Threads) => void} pick */
function drawMatrix(choice, pick) {
  const { subject, range } = choice;
  /** @type {Map<number, number>[]} */
  const [given, freed] = [new Map(), new Map()];
  eachCrossThreadFree(subject, range, (thread, _, bytes, freer) => {
    given.set(thread, (given.get(thread) ?? 0) + bytes);
    freed.set(freer, (freed.get(freer) ?? 0) + bytes);
  });
  const [rows, columns] = [matrixAxis(subject, given), matrixAxis(subject, freed)];
  const sums = rows.all.map(() => columns.all.map(() => 0));
  eachCrossThreadFree(subject, range, (thread, _, bytes, freer) => (sums[rows.placeOf.get(thread) ?? 0][columns.placeOf.get(freer) ?? 0] += bytes));
  const most = Math.max(...sums.flat());
  /** @type {(row: Threads, column: Threads, bytes: number) => HTMLElement} */
  const cell = (row, column, bytes) => {
    if (bytes === 0) return make("td", {});
    const ariaPressed = String(choice.threads?.label === row.label && choice.freers?.label === column.label);
    const title = `Allocated by ${row.label}, freed by ${column.label}`;
    const button = make("button", { type: "button", title, ariaPressed, onclick: () => pick(row, column) }, heapSize(subject, bytes));
    button.style.setProperty("--heat", `${12 + (38 * bytes) / most}%`);
    return make("td", {}, button);
  };
  const head = make("tr", {}, make("th", {}, "allocated by ↓  freed by →"), ...columns.all.map((it) => make("th", { scope: "col" }, it.label)));
  const body = rows.all.map((row, at) =>
    make("tr", {}, make("th", { scope: "row" }, row.label), ...columns.all.map((column, place) => cell(row, column, sums[at][place]))),
  );
  part("matrix").replaceChildren(...(body.length ? [make("table", {}, head, ...body)] : []));
  part("matrix-note").textContent = body.length ? "Choose a cell to see its stacks." : `None was seen${range ? " in the range" : ""}.`;
}
