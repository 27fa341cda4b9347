// Writes the reader's selection into the URL's fragment, and reads it back. Processes and threads go by their
// ids and frames by their names, so that a link also holds on an agent's page, which changes.

/** @param {Page} page @param {ProcessData} subject @returns {Choice} */
function firstChoice(page, subject) {
  return { subject, view: subject.view, unit: page.unit, inverted: false, ...EVERYTHING };
}

/** As in `3-9.12`. @param {ProcessData} subject @param {Threads} threads */
function idRuns(subject, { members }) {
  const ids = [...members].map((it) => subject.threads[it].id).sort((a, b) => a - b);
  const inRun = (/** @type {number} */ at) => ids[at] === ids[at - 1] + 1;
  return ids.map((id, at) => (!inRun(at) ? `.${id}` : inRun(at + 1) ? "" : `-${id}`)).join("").slice(1);
}

/** @param {Page} page @param {Choice} choice */
function fragmentOf(page, { subject, view, unit, threads, freers, range, search, inverted, zoom }) {
  const entries = Object.entries({
    process: page.processes.length > 1 ? subject.id : "",
    view,
    unit: unit === page.unit ? "" : unit,
    thread: threads ? idRuns(subject, threads) : "",
    freer: freers ? idRuns(subject, freers) : "",
    from: range ? range[0] / 1000 : "",
    to: range ? range[1] / 1000 : "",
    search,
    inverted: inverted ? 1 : "",
    zoom: zoom.join("."),
  });
  return `#${new URLSearchParams(entries.filter(([, value]) => value !== "").map(([key, value]) => [key, String(value)]))}`;
}

/** Returns the choice, and a note about any part that this report does not have. @param {Page} page @param {string} fragment @returns {[Choice, string]} */
function choiceOf(page, fragment) {
  const given = new URLSearchParams(fragment.slice(1));
  const named = page.processes.find((it) => String(it.id) === given.get("process"));
  const choice = firstChoice(page, named ?? page.processes[0]);
  if (given.has("process") && !named) return [choice, "The link's process is not in this report."];
  const { subject } = choice;
  const threadsAt = (/** @type {string} */ key) => {
    const runs = (given.get(key)?.split(".") ?? []).map((run) => run.split("-").map((id) => parseInt(id, 10)));
    const isNamed = (/** @type {number} */ id) => runs.some(([first, last]) => id >= first && id <= (last ?? first));
    const members = [...subject.threads.keys()].filter((it) => isNamed(subject.threads[it].id));
    return members.length ? threadsOf(subject, members) : null;
  };
  const found = {
    view: tableNamed(subject, given.get("view") ?? "")?.name,
    unit: ["bytes", "blocks"].find((it) => it === given.get("unit")),
    thread: threadsAt("thread"),
    freer: given.get("view") === CROSS_THREAD ? threadsAt("freer") : null,
  };
  const missing = Object.entries(found).filter(([key, value]) => given.has(key) && !value);
  const time = (/** @type {string} */ key, /** @type {number} */ otherwise) => (given.has(key) ? Number(given.get(key)) * 1000 : otherwise);
  return [
    {
      subject,
      view: found.view ?? choice.view,
      unit: found.unit ?? choice.unit,
      threads: found.thread,
      freers: found.view ? found.freer : null,
      range: given.has("from") || given.has("to") ? [time("from", page.since), time("to", page.until)] : null,
      search: given.get("search") ?? "",
      inverted: given.has("inverted"),
      zoom: given.get("zoom")?.split(".") ?? [],
    },
    missing.map(([key]) => `The link's ${key} is not in this report.`).join(" "),
  ];
}
