// The flame graph. d3-flame-graph draws the branches that are wide enough at the present zoom.

/**
 * @typedef {{ name: string, value: number, fade: boolean, branch: Branch, children: Drawn[] }} Drawn
 * @typedef {{ data: Drawn }} Placed
 */

const FRAME_HEIGHT = 20;
const NARROWEST_FRAME = 2;
/** Limits the frames that are drawn. A browser takes about a second to draw ten times as many. */
const MAX_FRAMES = 1500;

class Flame {
  /** @type {Branch | null} */ zoomed = null;
  /** @type {Branch | null} */ cursor = null;
  /** @type {(name: string) => boolean} */ wanted = () => false;
  /** @type {(branch: Branch) => string} */ describe = () => "";
  searching = false;

  constructor() {
    part("flame").addEventListener("keydown", (event) => this.press(event));
    part("flame").addEventListener("focus", () => this.point(this.cursor));
    part("unzoom").addEventListener("click", () => this.zoom(this.root()));
  }

  root() {
    let branch = this.zoomed;
    while (branch?.parent) branch = branch.parent;
    return branch;
  }

  /** Shows another tree, and keeps the zoom as far as the new tree has the same path. @param {Branch} branch */
  show(branch) {
    const path = [];
    for (let old = this.zoomed; old?.parent; old = old.parent) path.unshift(old.name);
    /** @type {Branch | undefined} */
    let same = branch;
    for (const name of path) same &&= childrenOf(same).find((it) => it.name === name);
    this.zoom(same ?? branch);
  }

  /** @param {Branch | null} branch */
  zoom(branch) {
    this.zoomed = this.cursor = branch;
    this.draw();
  }

  /** The widest branches under the zoomed branch, and the path from the root to that branch. @param {Branch} zoomed @param {number} width */
  visible(zoomed, width) {
    for (let least = (zoomed.value * NARROWEST_FRAME) / width; ; least *= 1.5) {
      /** @type {Drawn} */
      let top = { name: zoomed.name, value: zoomed.value, fade: false, branch: zoomed, children: [] };
      const all = [top];
      for (let at = 0; at < all.length && all.length <= MAX_FRAMES; at++) {
        for (const branch of childrenOf(all[at].branch).filter((it) => it.value >= least)) {
          const drawn = { name: branch.name, value: branch.value, fade: false, branch, children: [] };
          all[at].children.push(drawn);
          all.push(drawn);
        }
      }
      if (all.length > MAX_FRAMES && least < zoomed.value / 2) continue;
      for (let branch = zoomed.parent; branch; branch = branch.parent) {
        top = { name: branch.name, value: zoomed.value, fade: true, branch, children: [top] };
      }
      return top;
    }
  }

  draw() {
    const [holder, zoomed] = [part("flame"), this.zoomed];
    field("unzoom").disabled = !zoomed?.parent;
    holder.replaceChildren();
    part("detail").textContent = "";
    if (!zoomed?.value) return holder.append(make("p", { className: "quiet" }, "There is nothing in this view."));
    const chart = flamegraph()
      .width(holder.clientWidth)
      .cellHeight(FRAME_HEIGHT)
      .inverted(true)
      .transitionDuration(0)
      .setLabelHandler((/** @type {Placed} */ it) => this.describe(it.data.branch))
      .setColorMapper((/** @type {Placed} */ it) => this.colour(it.data.name))
      .onHover((/** @type {Placed} */ it) => (part("detail").textContent = this.describe(it.data.branch)))
      .onClick((/** @type {Placed} */ it) => this.zoom(it.data.branch));
    d3.select(holder).datum(this.visible(zoomed, holder.clientWidth)).call(chart);
    // Undo two defaults of the library: it animates each frame into place, and it leaves two empty rows.
    for (const frame of holder.querySelectorAll("g")) {
      frame.querySelector("rect")?.setAttribute("width", frame.getAttribute("width") ?? "0");
      frame.querySelector("div")?.append(frame.getAttribute("name") ?? "");
    }
    holder.firstElementChild?.setAttribute("height", String(chart.height() - 2 * FRAME_HEIGHT));
    this.point(this.cursor);
  }

  /** A function keeps its colour in every view. @param {string} name */
  colour(name) {
    if (this.wanted(name)) return "#c9a2ff";
    if (this.searching || name === "all" || name.startsWith("[")) return "#c8cdd6";
    let hash = 0;
    for (const letter of name) hash = (hash * 31 + letter.charCodeAt(0)) % 9973;
    return name.endsWith("_[k]") ? `hsl(${195 + (hash % 20)} 60% 74%)` : `hsl(${14 + (hash % 34)} 88% ${68 + (hash % 9)}%)`;
  }

  /** Puts the keyboard's cursor on a branch, if the branch is drawn. @param {Branch | null | undefined} branch */
  point(branch) {
    const frames = [...part("flame").querySelectorAll("g")];
    const frame = frames.find((it) => /** @type {Placed} */ (d3.select(it).datum()).data.branch === branch);
    if (!frame || !branch) return;
    const shown = part("flame").matches(":focus-visible");
    frames.forEach((it) => it.classList.toggle("cursor", shown && it === frame));
    if (shown) frame.scrollIntoView({ block: "nearest" });
    this.cursor = branch;
    part("detail").textContent = this.describe(branch);
  }

  /** @param {KeyboardEvent} event */
  press(event) {
    const { cursor } = this;
    if (!cursor) return;
    const siblings = cursor.parent ? childrenOf(cursor.parent) : [cursor];
    /** @type {Record<string, () => void>} */
    const actions = {
      ArrowUp: () => this.point(cursor.parent),
      ArrowDown: () => this.point(childrenOf(cursor)[0]),
      ArrowLeft: () => this.point(siblings[siblings.indexOf(cursor) - 1]),
      ArrowRight: () => this.point(siblings[siblings.indexOf(cursor) + 1]),
      Enter: () => this.zoom(cursor),
      Escape: () => this.zoom(this.root()),
    };
    if (!Object.hasOwn(actions, event.key)) return;
    event.preventDefault();
    actions[event.key]();
  }
}
