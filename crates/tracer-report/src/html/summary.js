// Draws what does not depend on the selection: the verdict, and what an inspection found in the heap.

const FIRST_HOLDERS = 12;

/** @param {Page} page @param {ProcessData} subject */
function drawVerdict(page, subject) {
  const [verdict, ...others] = subject.findings;
  document.title = `${subject.label}: ${verdict.kind} · tracer`;
  part("heading").textContent = `${subject.heading} · ${new Date(page.started * 1000).toLocaleString()}`;
  part("verdict").dataset.tone = verdict.alarm ? "alarm" : verdict.kind === "unknown" ? "unknown" : "calm";
  const frames = verdict.frames.flatMap(([{ name, full_name, at }, source]) => [
    make("span", { title: full_name ?? name }, name),
    make("span", { className: "quiet" }, at),
    make("span", { className: "source" }, source ?? ""),
  ]);
  const lines = [...(verdict.next ? [["Next: ", verdict.next]] : []), ...others.map((it) => ["Also: ", it.summary])];
  part("verdict").replaceChildren(
    make("div", { className: "kind" }, `Verdict: ${verdict.kind}`),
    make("h1", {}, verdict.summary),
    ...lines.map(([lead, text]) => make("p", {}, make("strong", {}, lead), text)),
    ...page.notes.map((note) => make("p", { className: "quiet" }, note)),
    make("div", { className: "frames", hidden: !frames.length }, ...frames),
  );
  part("trust").replaceChildren(...subject.trust.map((sentence) => make("li", {}, sentence)));
}

/** @param {ProcessData} subject @param {(view: string) => void} pick */
function drawProof(subject, pick) {
  const { inspection } = subject;
  part("proof").hidden = !inspection;
  if (!inspection) return;
  /** @type {(view: string, title: string, amount: number[], doubt: string | null) => HTMLElement} */
  const figure = (view, title, [bytes, blocks], doubt) =>
    make(
      "button",
      { type: "button", id: view, value: String(bytes), disabled: !tableNamed(subject, view)?.rows.length, onclick: () => pick(view) },
      make("span", { className: "quiet" }, title),
      make("strong", {}, bytes ? size(bytes) : doubt ? "not known" : "nothing"),
      make("span", { className: "quiet" }, bytes ? `in ${counted(blocks, "block")}` : (doubt ?? "")),
    );
  const { leaked, reachable, doubt } = inspection;
  const figures = [figure("leaked", "Leaked", leaked, doubt), figure("reachable", "Still reachable", reachable, doubt)];
  part("reach").replaceChildren(...figures);
  drawHolders(inspection.holders);
  const head = make("tr", {}, ...["type", "blocks", "bytes", "leaked"].map((title) => make("th", { scope: "col" }, title)));
  const rows = inspection.types.map(({ name, full_name, blocks, bytes, leaked }) => {
    const cells = [blocks.toLocaleString("en"), bytes ? size(bytes) : "", leaked ? size(leaked) : ""];
    return make("tr", {}, make("th", { scope: "row", title: full_name }, name), ...cells.map((text) => make("td", {}, text)));
  });
  const more = inspection.more_types ? [make("tr", {}, make("td", { className: "quiet" }, `and ${counted(inspection.more_types, "smaller type")}`))] : [];
  part("types").replaceChildren(head, ...rows, ...more);
  part("types-part").hidden = rows.length === 0;
}

/** A holder's children are made when it is opened. The largest root starts open. @param {HeapPart[]} holders */
function drawHolders(holders) {
  /** @type {Map<number | null, number[]>} */
  const children = new Map();
  holders.forEach(({ parent }, index) => children.get(parent)?.push(index) ?? children.set(parent, [index]));
  children.forEach((all) => all.sort((a, b) => holders[b].bytes - holders[a].bytes));
  /** @type {(line: (Node | string)[], inner: number[], open: boolean) => HTMLElement} */
  const opening = (line, inner, open) => {
    const details = make("details", { open }, make("summary", {}, ...line));
    details.addEventListener("toggle", () => details.append(...listed(inner, false)), { once: true });
    return details;
  };
  /** @type {(indices: number[], opensFirst: boolean) => HTMLElement[]} */
  const listed = (indices, opensFirst) => {
    const items = indices.slice(0, FIRST_HOLDERS).map((index, rank) => {
      const [{ name, full_name, blocks, bytes }, inner] = [holders[index], children.get(index)];
      const line = [make("span", { title: full_name }, name), make("span", { className: "quiet" }, `${size(bytes)} in ${counted(blocks, "block")}`)];
      return inner ? opening(line, inner, opensFirst && rank === 0) : make("div", {}, ...line);
    });
    const rest = indices.slice(FIRST_HOLDERS);
    return rest.length ? [...items, opening([`${rest.length.toLocaleString("en")} more`], rest, false)] : items;
  };
  part("holders").replaceChildren(...listed(children.get(null) ?? [], true));
  part("holders-part").hidden = holders.length === 0;
}
