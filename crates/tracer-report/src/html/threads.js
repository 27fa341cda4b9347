// Draws each thread's lifetime as a lane, and the matrix of cross-thread frees.

const MAX_IN_MATRIX = 10;

/** @type {WeakMap<Table, Set<number>>} */
const threadsOfTables = new WeakMap();

/** The threads that have anything in a view. @param {Table} table */
function threadsIn(table) {
  const threads = threadsOfTables.get(table) ?? new Set(table.rows.filter((_, at) => at % 4 === 0 && table.rows[at + 2] > 0));
  threadsOfTables.set(table, threads);
  return threads;
}

/** Each thread's total in a view, and the part of it that is set aside. @param {Choice} choice @param {Stacks} stacks @param {string} view */
function byThread(choice, stacks, view) {
  const [all, aside] = [0, 0].map(() => new Float64Array(choice.subject.threads.length));
  const table = tableNamed(choice.subject, view);
  if (table) eachRow(choice, table, "bytes", (thread, node, bytes) => ((all[thread] += bytes), (aside[thread] += stacks.setAside[node] * bytes)));
  return { view, table, all, aside };
}

/** Each lane's figure, and the view behind it. Those that left the most come first. @param {Page} page @param {Choice} choice @param {Stacks} stacks */
function laneFigures({ groups_threads, since }, choice, stacks) {
  const { subject, range } = choice;
  const views = ["outlived", "stranded", "live"].map((view) => byThread(choice, stacks, view));
  const ran = (/** @type {Lane} */ { from, to }) => (range ? from <= range[1] && to >= range[0] : to >= since);
  const shown = [...subject.threads.keys()].filter((it) => subject.threads[it].is_shown && (ran(subject.threads[it]) || views[2].all[it] > 0));
  const hasExited = (/** @type {Lane} */ { exited, to }) => exited && (!range || to <= range[1]);
  const lanes = groupsOf(subject, shown, (it) => (groups_threads ? `${it.group} ${hasExited(it)}` : String(it.id))).map((threads) => {
    const members = [...threads.members];
    const sum = (/** @type {Float64Array} */ column) => members.reduce((all, thread) => all + column[thread], 0);
    const [outlived, stranded, live] = views.map(({ view, table, all, aside }) => ({ view, table, bytes: sum(all), aside: sum(aside) }));
    const left = stranded.bytes > outlived.bytes ? stranded : outlived;
    const isLeak = left.bytes > left.aside;
    return { threads, figure: isLeak ? left : live, isLeak, exited: hasExited(subject.threads[members[0]]) };
  });
  return lanes.sort((a, b) => Number(b.isLeak) - Number(a.isLeak) || b.figure.bytes - a.figure.bytes);
}

/** @param {Choice} choice @param {ReturnType<typeof laneFigures>[number]} lane */
function laneText({ subject, range }, { figure: { view, table, bytes, aside }, exited }) {
  if (!table || table.unknown) return "heap not traced";
  if (bytes === 0) return `${exited ? "left" : "holds"} ${subject.nothing}${range ? " from this range" : ""}`;
  const amount = formatValue(table, "bytes", bytes);
  if (view !== "live") return view === "stranded" ? `stranded ${amount}` : `left ${amount} behind`;
  return aside === bytes ? `${amount} set aside` : exited && range ? `handed off ${amount}` : `${range ? "gained" : "holds"} ${amount}`;
}

/** @param {Page} page @param {Choice} choice @param {Stacks} stacks @param {number} most @param {(threads: Threads, view: string) => void} pick */
function drawLanes(page, choice, stacks, most, pick) {
  const [{ since, until }, { subject, range }, all] = [page, choice, laneFigures(page, choice, stacks)];
  const lanes = all.slice(0, most).map((lane) => {
    const { threads, figure, isLeak, exited } = lane;
    const members = [...threads.members].map((it) => subject.threads[it]);
    const [from, to] = [members.reduce((first, it) => Math.min(first, it.from), until), members.reduce((last, it) => Math.max(last, it.to), since)];
    const life = make("span", { className: "life" });
    life.style.left = percent(Math.max(from - since, 0), until - since);
    life.style.width = percent(to - Math.max(from, since), until - since);
    // A lane without a figure leads to whatever else its threads have.
    const others = [tableOf(choice), ...subject.views].filter((it) => !range || !hasHistory(it));
    const view = figure.bytes > 0 ? figure.view : others.find((it) => [...threads.members].some((thread) => threadsIn(it).has(thread)))?.name;
    return make(
      "button",
      {
        type: "button",
        className: `lane ${exited ? "exited" : ""} ${isLeak ? "left" : ""}`,
        value: String(figure.bytes),
        title: `${threads.label}, from ${duration(from)} to ${members[0].exited ? `its exit at ${duration(to)}` : "the end"}`,
        ariaPressed: String(areSame(choice.threads, threads)),
        disabled: !view,
        onclick: () => view && pick(threads, view),
      },
      make("span", {}, threads.label),
      make("span", { className: "track" }, life),
      make("span", {}, laneText(choice, lane)),
    );
  });
  part("lanes").replaceChildren(...lanes);
  part("more").hidden = all.length <= most;
  const count = (/** @type {typeof all} */ some) => some.reduce((sum, it) => sum + it.threads.members.size, 0);
  const exited = count(all.filter((it) => it.exited)).toLocaleString("en");
  const hint = lanes.some((it) => !it.disabled) ? " Choose one to see its stacks." : "";
  part("lanes-note").textContent = `${counted(count(all), "thread")}${range ? " ran in the range" : ""}, ${exited} exited.${hint}`;
}

/** The busiest threads, or their groups if they are many, and one entry for all others. @param {Page} page @param {ProcessData} subject @param {Map<number, number>} bytes */
function matrixAxis(page, subject, bytes) {
  const all = page.groups_threads || bytes.size > MAX_IN_MATRIX ? groupsOf(subject, bytes.keys()) : [...bytes.keys()].map((it) => threadsOf(subject, [it]));
  const sums = new Map(all.map((it) => [it, [...it.members].reduce((sum, thread) => sum + (bytes.get(thread) ?? 0), 0)]));
  all.sort((a, b) => (sums.get(b) ?? 0) - (sums.get(a) ?? 0));
  const others = all.splice(MAX_IN_MATRIX).flatMap((it) => [...it.members]);
  if (others.length) all.push({ label: counted(others.length, "other"), members: new Set(others) });
  return { all, placeOf: new Map(all.flatMap((it, place) => [...it.members].map((thread) => [thread, place]))) };
}

/** @param {Page} page @param {Choice} choice @param {(threads: Threads, freers: Threads) => void} pick */
function drawMatrix(page, choice, pick) {
  const { subject, range } = choice;
  const live = tableOf({ ...choice, view: "live" });
  /** @type {Map<number, number>[]} */
  const [given, freed] = [new Map(), new Map()];
  eachCrossThreadFree(subject, range, (thread, _, bytes, freer) => {
    given.set(thread, (given.get(thread) ?? 0) + bytes);
    freed.set(freer, (freed.get(freer) ?? 0) + bytes);
  });
  const [rows, columns] = [matrixAxis(page, subject, given), matrixAxis(page, subject, freed)];
  const sums = rows.all.map(() => columns.all.map(() => 0));
  eachCrossThreadFree(subject, range, (thread, _, bytes, freer) => (sums[rows.placeOf.get(thread) ?? 0][columns.placeOf.get(freer) ?? 0] += bytes));
  const most = Math.max(...sums.flat());
  /** @type {(row: Threads, column: Threads, bytes: number) => HTMLElement} */
  const cell = (row, column, bytes) => {
    if (bytes === 0) return make("td", {});
    const ariaPressed = String(areSame(choice.threads, row) && areSame(choice.freers, column));
    const title = `Allocated by ${row.label}, freed by ${column.label}`;
    const button = make("button", { type: "button", value: String(bytes), title, ariaPressed, onclick: () => pick(row, column) }, formatValue(live, "bytes", bytes));
    button.style.setProperty("--heat", `${12 + (38 * bytes) / most}%`);
    return make("td", {}, button);
  };
  const head = make("tr", {}, make("th", {}, "allocated by ↓  freed by →"), ...columns.all.map((it) => make("th", { scope: "col" }, it.label)));
  const body = rows.all.map((row, at) =>
    make("tr", {}, make("th", { scope: "row" }, row.label), ...columns.all.map((column, place) => cell(row, column, sums[at][place]))),
  );
  part("matrix").replaceChildren(...(body.length ? [make("table", {}, head, ...body)] : []));
  const none = live.unknown ? `Not known. ${live.unknown}` : `Other threads freed ${subject.nothing}${range ? " in this range" : ""}.`;
  part("matrix-note").textContent = body.length ? "Choose a cell to see its stacks." : none;
}
