// Holds the reader's selection, and redraws the page when the selection changes.

const FIRST_LANES = 12;
const MAX_THREAD_OPTIONS = 200;

class Dashboard {
  lanes = FIRST_LANES;
  /** The flame graph's self value for each node. */
  own = new Float64Array();
  total = 0;
  /** @type {Threads[]} */ offered = [];

  /** @param {Page} page */
  constructor(page) {
    this.page = page;
    this.stacks = new Stacks(page);
    this.flame = new Flame();
    this.timeline = new Timeline(page, (range) => this.choose({ range }));
    const subject = page.processes[0];
    /** @type {Choice} */
    this.choice = { subject, view: subject.view, unit: page.unit, threads: null, freers: null, range: null };
    part("process").replaceChildren(...page.processes.map((it) => new Option(`${it.label}: ${it.findings[0].kind}`)));
    part("process").hidden = page.processes.length < 2;
    for (const element of document.querySelectorAll(".of-trace")) element.toggleAttribute("hidden", page.is_snapshot);
    this.listen();
    this.open(subject);
  }

  listen() {
    /** @type {(id: string, act: (index: number) => void, event?: string) => void} */
    const on = (id, act, event = "change") => part(id).addEventListener(event, () => act(/** @type {HTMLSelectElement} */ (part(id)).selectedIndex));
    on("process", (index) => this.open(this.page.processes[index]));
    on("view", () => this.choose({ view: field("view").value, freers: null }));
    on("unit", () => this.choose({ unit: field("unit").value }));
    on("thread", (index) => this.choose({ threads: this.offered[index - 1] ?? null, freers: null }));
    on("invert", () => this.choose({}));
    on("search", () => (this.search(), this.flame.draw()), "input");
    on("more", () => ((this.lanes *= 4), this.drawThreads()), "click");
    on("theme", () => (setTheme(document.documentElement.dataset.theme !== "dark"), this.redraw()), "click");
    addEventListener("resize", () => this.redraw());
    addEventListener("keydown", (event) => {
      if (event.key !== "/" || event.target instanceof HTMLInputElement) return;
      event.preventDefault();
      part("search").focus();
    });
  }

  /** @param {ProcessData} subject */
  open(subject) {
    const [verdict, ...others] = subject.findings;
    document.title = `${subject.label}: ${verdict.kind} · tracer`;
    part("heading").textContent = `${subject.heading} · ${new Date(this.page.started * 1000).toLocaleString()}`;
    part("verdict").dataset.tone = verdict.alarm ? "alarm" : verdict.kind === "unknown" ? "unknown" : "calm";
    const frames = verdict.frames.flatMap(({ name, place, source }) => [
      make("span", { title: name }, name),
      make("span", { className: "quiet" }, place),
      make("span", { title: source ?? "" }, source ?? ""),
    ]);
    const lines = [...(verdict.next ? [["Next: ", verdict.next]] : []), ...others.map((it) => ["Also: ", it.summary])];
    part("verdict").replaceChildren(
      make("div", { className: "kind" }, `Verdict: ${verdict.kind}`),
      make("h1", {}, verdict.summary),
      ...lines.map(([lead, text]) => make("p", {}, make("strong", {}, lead), text)),
      ...this.page.notes.map((note) => make("p", { className: "quiet" }, note)),
      make("div", { className: "frames", hidden: !frames.length }, ...frames),
    );
    part("trust").replaceChildren(...subject.trust.map((clause) => make("li", {}, clause)));
    drawTypes(subject);
    this.timeline.draw(subject);
    this.choose({ subject, view: subject.view, threads: null, freers: null });
  }

  redraw() {
    this.timeline.draw(this.choice.subject);
    this.timeline.mark(this.choice.range);
    this.flame.draw();
  }

  /** @param {Partial<Choice>} change */
  choose(change) {
    const choice = Object.assign(this.choice, change);
    if (choice.range && !hasHistory(tableOf(choice))) {
      const other = choice.subject.views.find(hasHistory);
      Object.assign(choice, other ? { view: other.name } : { range: null });
    }
    const bytesOnly = Boolean(choice.range || choice.freers);
    if (bytesOnly) choice.unit = "bytes";
    const options = choice.subject.views.map((it) =>
      Object.assign(new Option(it.name, it.name, false, it.name === choice.view), { disabled: Boolean(choice.range) && !hasHistory(it) }),
    );
    part("view").replaceChildren(...options);
    Object.assign(field("unit"), { value: choice.unit, disabled: bytesOnly, hidden: !tableOf(choice).has_blocks });
    this.timeline.mark(choice.range);
    this.drawStacks();
    this.drawThreads();
  }

  drawStacks() {
    const { choice, stacks } = this;
    const { subject, threads, freers, range, unit } = choice;
    const [table, shares] = [tableOf(choice), new Float64Array(subject.threads.length)];
    const own = new Float64Array(stacks.count);
    eachChosen(choice, (thread, node, value) => {
      shares[thread] += value;
      if (!threads || threads.members.has(thread)) own[node] += value;
    });
    // A stack that shrank in the range has no width.
    this.own = own.map((value) => Math.max(value, 0));
    const root = field("invert").checked ? stacks.innermostFirst(this.own) : stacks.outermostFirst(this.own);
    this.total = root.value;
    const span = range ? ` from ${duration(range[0])} to ${duration(range[1])}` : "";
    const meaning = freers ? `Freed by ${freers.label}` : range && table.changes ? `Growth of ${table.name}` : table.meaning;
    part("flame-title").textContent = meaning + span;
    part("total").textContent = formatValue(table, unit, root.value);
    part("total").dataset.value = String(root.value);
    this.offerThreads(shares);
    this.flame.describe = ({ name, value }) => `${name}: ${formatValue(table, unit, value)}, ${percent(value, root.value)}`;
    this.search();
    this.flame.show(root);
  }

  /** @param {Float64Array} shares Each thread's total in the view. */
  offerThreads(shares) {
    const { subject, threads } = this.choice;
    const holders = [...shares.keys()].filter((it) => shares[it] > 0).sort((a, b) => shares[b] - shares[a]);
    const groups = groupsOf(subject, holders).filter((it) => it.members.size > 1);
    const all = [...groups.slice(0, MAX_THREAD_OPTIONS), ...holders.slice(0, MAX_THREAD_OPTIONS).map((it) => singleThread(subject, it))];
    this.offered = threads && !all.some((it) => it.label === threads.label) ? [threads, ...all] : all;
    const options = this.offered.map(({ label }) => new Option(label, label, false, label === threads?.label));
    part("thread").replaceChildren(new Option("All threads"), ...options);
  }

  search() {
    const text = field("search").value.trim().toLowerCase();
    this.flame.searching = text !== "";
    this.flame.wanted = (name) => text !== "" && name.toLowerCase().includes(text);
    const found = text ? this.stacks.through(this.own, this.flame.wanted) : 0;
    const words = found ? `${formatValue(tableOf(this.choice), this.choice.unit, found)} match, ${percent(found, this.total)}` : "No match";
    part("matches").textContent = text ? words : "";
  }

  drawThreads() {
    /** @param {Partial<Choice>} change */
    const lead = (change) => {
      this.choose(change);
      part("stacks").scrollIntoView({ block: "nearest" });
      part("flame").focus({ preventScroll: true });
    };
    const { choice } = this;
    const view = choice.freers ? choice.subject.view : choice.view;
    drawLanes(this.page, choice, this.lanes, (threads) =>
      lead({ view, threads: choice.threads?.label === threads.label && !choice.freers ? null : threads, freers: null }),
    );
    drawMatrix(choice, (threads, freers) => lead({ view: CROSS_THREAD, threads, freers }));
  }
}

/** @param {ProcessData} subject */
function drawTypes({ types }) {
  const head = make("tr", {}, ...["type", "blocks", "bytes", "leaked"].map((title) => make("th", { scope: "col" }, title)));
  const rows = types.map(({ name, blocks, bytes, leaked }) => {
    const figures = [blocks.toLocaleString("en"), bytes ? size(bytes) : "", leaked ? size(leaked) : ""];
    return make("tr", {}, make("th", { scope: "row", title: name }, name), ...figures.map((figure) => make("td", {}, figure)));
  });
  part("types").replaceChildren(head, ...rows);
  part("types-section").hidden = types.length === 0;
}

/** @param {boolean} dark */
function setTheme(dark) {
  document.documentElement.dataset.theme = dark ? "dark" : "light";
  part("theme").textContent = dark ? "Light" : "Dark";
}

setTheme(matchMedia("(prefers-color-scheme: dark)").matches);
unpack(part("data").textContent ?? "").then((page) => {
  if (page.processes.length > 0) {
    part("graphic").hidden = false;
    part("text").removeAttribute("open");
    new Dashboard(page);
  }
  document.body.dataset.ready = "yes";
});
