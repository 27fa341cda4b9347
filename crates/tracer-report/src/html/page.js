// Holds the reader's selection, and redraws the page when the selection changes.

const FIRST_LANES = 12;
const MAX_THREAD_OPTIONS = 200;

class Dashboard {
  lanes = FIRST_LANES;
  /** The flame graph's self value for each node. */
  own = new Float64Array();
  /** @type {Threads[]} */ offered = [];
  /** @type {ProcessData | null} */ drawn = null;
  /** The last step was a change to the search, so the next such change is part of it. */
  isTyping = false;

  /** @param {Page} page */
  constructor(page) {
    this.page = page;
    this.stacks = new Stacks(page);
    this.flame = new Flame((zoom) => this.choose({ zoom }));
    this.timeline = new Timeline(page, (range) => this.choose({ range }));
    this.choice = firstChoice(page, page.processes[0]);
    part("process").replaceChildren(...page.processes.map((it) => new Option(`${it.label}: ${it.findings[0].kind}`, String(it.id))));
    part("process").hidden = page.processes.length < 2;
    for (const element of document.querySelectorAll(".of-trace")) element.toggleAttribute("hidden", page.is_snapshot);
    this.listen();
    this.followLink();
  }

  listen() {
    const { page } = this;
    /** @type {(id: string, act: (index: number) => void, event?: string) => void} */
    const on = (id, act, event = "change") => part(id).addEventListener(event, () => act(/** @type {HTMLSelectElement} */ (part(id)).selectedIndex));
    on("process", (index) => this.choose(firstChoice(page, page.processes[index])));
    on("view", () => this.choose({ view: field("view").value, freers: null }));
    on("unit", () => this.choose({ unit: field("unit").value }));
    on("thread", (index) => this.choose({ threads: this.offered[index - 1] ?? null, freers: null }));
    on("invert", () => this.choose({ inverted: field("invert").checked, zoom: [] }));
    on("search", () => this.choose({ search: field("search").value }, true), "input");
    on("next", () => this.zoomToNextMatch(), "click");
    on("everything", () => this.choose(EVERYTHING), "click");
    on("more", () => ((this.lanes *= 4), this.drawThreads()), "click");
    on("theme", () => (setTheme(document.documentElement.dataset.theme !== "dark"), this.redraw()), "click");
    addEventListener("resize", () => this.redraw());
    addEventListener("popstate", () => this.followLink());
    addEventListener("keydown", (event) => {
      if (event.key === "Escape") this.choose(EVERYTHING);
      else if (event.key === "Enter" && event.target === part("search")) this.zoomToNextMatch();
      else if (event.key === "/" && !(event.target instanceof HTMLInputElement)) part("search").focus();
      else return;
      event.preventDefault();
    });
  }

  followLink() {
    const [choice, note] = choiceOf(this.page, location.hash);
    this.isTyping = false;
    this.show(choice, note);
  }

  /** Takes a step that Back undoes. @param {Partial<Choice>} change */
  choose(change, isTyping = false) {
    const before = fragmentOf(this.page, this.choice);
    this.show({ ...this.choice, ...change }, "");
    const after = fragmentOf(this.page, this.choice);
    if (after !== before) history[isTyping && this.isTyping ? "replaceState" : "pushState"](null, "", after);
    this.isTyping = isTyping;
  }

  /** Shows the stacks behind a figure elsewhere on the page. @param {Partial<Choice>} change */
  lead(change) {
    this.choose({ ...EVERYTHING, range: this.choice.range, unit: "bytes", ...change });
    part("stacks").scrollIntoView({ block: "nearest" });
    part("flame").focus({ preventScroll: true });
  }

  /** @param {Choice} choice @param {string} note */
  show(choice, note) {
    const { subject } = (this.choice = choice);
    if (this.drawn !== subject) {
      this.drawn = subject;
      drawVerdict(this.page, subject);
      drawProof(subject, (view) => this.lead({ view, range: null }));
      this.timeline.draw(subject);
    }
    const [range, correction] = corrected(this.page, subject, choice.range);
    choice.range = range;
    if (isFromHistory(choice)) choice.unit = "bytes";
    field("process").value = String(subject.id);
    part("view").replaceChildren(...subject.views.map((it) => new Option(it.name, it.name, false, it.name === choice.view)));
    Object.assign(field("unit"), { value: choice.unit, disabled: isFromHistory(choice), hidden: !tableOf(choice).has_blocks });
    field("invert").checked = choice.inverted;
    if (field("search").value !== choice.search) field("search").value = choice.search;
    Object.assign(part("note"), { textContent: note, hidden: !note });
    this.timeline.mark(range, correction);
    this.drawStacks();
    this.drawThreads();
    field("everything").disabled = fragmentOf(this.page, choice) === fragmentOf(this.page, { ...choice, ...EVERYTHING });
  }

  redraw() {
    this.timeline.draw(this.choice.subject);
    this.timeline.mark(this.choice.range, "");
    this.flame.draw();
  }

  drawStacks() {
    const { choice, stacks, flame } = this;
    const { subject, threads, unit } = choice;
    const [table, shares] = [tableOf(choice), new Float64Array(subject.threads.length)];
    const hasIntervals = table.mean > 0 && unit === "bytes" && !isFromHistory(choice);
    const [own, seen, variance] = [0, 0, 0].map(() => new Float64Array(stacks.count));
    eachChosen(choice, (thread, node, value, row) => {
      shares[thread] += value;
      if (threads && !threads.members.has(thread)) return;
      own[node] += value;
      if (hasIntervals) [seen[node], variance[node]] = [seen[node] + table.spread[2 * row], variance[node] + table.spread[2 * row + 1]];
    });
    this.own = own;
    const root = choice.inverted ? stacks.innermostFirst(own) : stacks.outermostFirst(own);
    const bounds = (/** @type {Branch} */ it) => (hasIntervals ? interval(it.value, it.sum(seen), it.sum(variance), table.mean) : []);
    const figure = (/** @type {Branch} */ it) => formatValue(table, unit, it.value) + (hasIntervals ? ` (${bounds(it).map(size).join(" to ")})` : "");
    part("flame-title").textContent = titleOf(choice);
    part("total").textContent = table.unknown ? "not known" : figure(root);
    Object.assign(part("total").dataset, { value: table.unknown ? "" : root.value, interval: bounds(root).join(" ") });
    this.offerThreads(shares);
    flame.describe = (it) => `${it.frame.full_name ?? it.frame.name}${it.frame.at && ` at ${it.frame.at}`}: ${figure(it)}, ${percent(it.value, root.value)}`;
    flame.whyEmpty = table.unknown ?? `This view has ${table.has_blocks ? subject.nothing : "no sample"}${threads || choice.range ? " for this selection" : ""}.`;
    flame.inverted = choice.inverted;
    this.search(root.value);
    if (!flame.show(root, choice.zoom)) choice.zoom = [];
  }

  /** @param {Float64Array} shares Each thread's total in the view. */
  offerThreads(shares) {
    const { subject, threads } = this.choice;
    const holders = [...shares.keys()].filter((it) => shares[it] > 0).sort((a, b) => shares[b] - shares[a]);
    const groups = groupsOf(subject, holders).filter((it) => it.members.size > 1);
    const all = [...groups.slice(0, MAX_THREAD_OPTIONS), ...holders.slice(0, MAX_THREAD_OPTIONS).map((it) => threadsOf(subject, [it]))];
    this.offered = threads && !all.some((it) => areSame(threads, it)) ? [threads, ...all] : all;
    const options = this.offered.map((it) => new Option(it.label, it.label, false, areSame(threads, it)));
    part("thread").replaceChildren(new Option("All threads"), ...options);
  }

  /** @param {number} total */
  search(total) {
    const { choice, flame } = this;
    const text = choice.search.trim().toLowerCase();
    // A search for line 1 must not find line 15.
    const isAt = (/** @type {string} */ at) => (/:\d+$/.test(text) ? at.endsWith(text) : at.includes(text));
    flame.wanted = text ? ({ name, full_name, at }) => `${name} ${full_name ?? ""}`.toLowerCase().includes(text) || isAt(at.toLowerCase()) : null;
    const found = flame.wanted ? this.stacks.passing(flame.wanted).reduce((sum, passes, node) => sum + passes * this.own[node], 0) : 0;
    const words = found ? `${formatValue(tableOf(choice), choice.unit, found)} match, ${percent(found, total)}` : "No match";
    part("matches").textContent = text ? words : "";
    part("next").hidden = !found;
  }

  zoomToNextMatch() {
    const { wanted } = this.flame;
    const paths = wanted ? this.stacks.pathsTo(this.own, wanted, this.choice.inverted) : [];
    if (paths.length) this.choose({ zoom: paths[(paths.indexOf(this.choice.zoom.join(".")) + 1) % paths.length].split(".") });
  }

  drawThreads() {
    if (this.page.is_snapshot) return;
    drawLanes(this.page, this.choice, this.stacks, this.lanes, (threads, view) => this.lead({ view, threads }));
    drawMatrix(this.page, this.choice, (threads, freers) => this.lead({ view: CROSS_THREAD, threads, freers }));
  }
}

/** @param {Choice} choice */
function titleOf(choice) {
  const [{ freers, range }, table] = [choice, tableOf(choice)];
  const title = freers ? `Freed by ${freers.label}` : table.title;
  if (!range) return title;
  if (!hasHistory(table)) return `${title}, in the whole trace (this view has no times)`;
  return `${table.changes ? `Growth of ${table.name}` : title} from ${duration(range[0])} to ${duration(range[1])}`;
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
