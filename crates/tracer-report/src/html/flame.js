// The flame graph. d3-flame-graph draws the branches that are wide enough at the present zoom.

/**
 * @typedef {{ name: string, value: number, fade: boolean, branch: Branch, above: Drawn | null, children: Drawn[] }} Drawn
 * @typedef {{ data: Drawn }} Placed
 */

const FRAME_HEIGHT = 20;
const NARROWEST_FRAME = 2;
const LABEL_FONT = "12px system-ui, sans-serif";
const LABEL_MARGINS = 10;
/** Limits the frames that are drawn. A browser takes about a second to draw ten times as many. */
const MAX_FRAMES = 1500;
/** A run of at least this many frames of the runtime's start-up is drawn as one. */
const MIN_FOLDED_FRAMES = 3;
/** The rows that stay in sight above the frame that the graph scrolls to. */
const ROWS_ABOVE = 4;

class Flame {
  /** @type {Branch | null} */ zoomed = null;
  /** @type {Drawn | null} */ cursor = null;
  /** @type {((frame: Frame) => boolean) | null} */ wanted = null;
  /** @type {(branch: Branch) => string} */ describe = () => "";
  whyEmpty = "";
  inverted = false;
  ruler = /** @type {CanvasRenderingContext2D} */ (make("canvas", {}).getContext("2d"));

  /** @param {(zoom: string[]) => void} select */
  constructor(select) {
    this.zoom = (/** @type {Branch} */ branch) => select(pathTo(branch).map((it) => keyOf(it.frame)));
    this.ruler.font = LABEL_FONT;
    part("flame").addEventListener("keydown", (event) => this.press(event));
    part("flame").addEventListener("focus", () => this.point(this.cursor));
    part("unzoom").addEventListener("click", () => select([]));
  }

  /** Shows a tree. Returns false if it does not have the path to zoom to. @param {Branch} root @param {string[]} zoom */
  show(root, zoom) {
    /** @type {Branch | undefined} */
    let branch = root;
    for (const key of zoom) branch &&= childrenOf(branch).find((it) => keyOf(it.frame) === key);
    this.zoomed = branch ?? root;
    this.draw();
    return Boolean(branch);
  }

  /** Whether only the runtime's start-up has run up to this branch. @param {Branch} branch */
  isStartUp(branch) {
    return !this.inverted && branch.frame.is_start_up && pathTo(branch).every(({ frame }) => frame.is_start_up && !this.wanted?.(frame));
  }

  /** @param {Branch} first @param {Drawn | null} above @returns {Drawn} */
  folded(first, above) {
    let [last, count] = [first, 1];
    while (childrenOf(last)[0]?.value === first.value && this.isStartUp(childrenOf(last)[0])) [last, count] = [childrenOf(last)[0], count + 1];
    const [name, branch] = count < MIN_FOLDED_FRAMES ? [first.frame.name, first] : [`[${count} frames of start-up]`, last];
    return { name, value: first.value, fade: false, branch, above, children: [] };
  }

  /** The zoomed branch, with the widest branches under it. @param {Branch} zoomed @param {number} width */
  visible(zoomed, width) {
    for (let least = (zoomed.value * NARROWEST_FRAME) / width; ; least *= 1.5) {
      /** @type {Drawn[]} */
      const all = [{ name: zoomed.frame.name, value: zoomed.value, fade: false, branch: zoomed, above: null, children: [] }];
      for (let at = 0; at < all.length && all.length <= MAX_FRAMES; at++) {
        all[at].children = childrenOf(all[at].branch).filter((it) => it.value >= least).map((it) => this.folded(it, all[at]));
        all.push(...all[at].children);
      }
      if (all.length <= MAX_FRAMES || least >= zoomed.value / 2) return all[0];
    }
  }

  draw() {
    const [holder, zoomed] = [part("flame"), this.zoomed];
    field("unzoom").disabled = !zoomed?.parent;
    holder.replaceChildren();
    part("detail").textContent = "";
    this.cursor = zoomed?.value ? this.visible(zoomed, holder.clientWidth) : null;
    if (!zoomed || !this.cursor) return holder.append(make("p", { className: "quiet" }, this.whyEmpty));
    let [top, row] = [this.cursor, 0];
    for (let branch = zoomed.parent; branch; branch = branch.parent, row++) {
      top = top.above = { name: branch.frame.name, value: zoomed.value, fade: true, branch, above: null, children: [top] };
    }
    const chart = flamegraph()
      .width(holder.clientWidth)
      .cellHeight(FRAME_HEIGHT)
      .inverted(true)
      .transitionDuration(0)
      .setLabelHandler((/** @type {Placed} */ it) => this.describe(it.data.branch))
      .setColorMapper((/** @type {Placed} */ it) => this.colour(it.data))
      .onHover((/** @type {Placed} */ it) => (part("detail").textContent = this.describe(it.data.branch)))
      .onClick((/** @type {Placed} */ it) => this.zoom(it.data.branch));
    d3.select(holder).datum(top).call(chart);
    // Undo two defaults of the library: it animates each frame into place, and it leaves two empty rows.
    for (const frame of holder.querySelectorAll("g")) {
      const width = frame.getAttribute("width") ?? "0";
      frame.querySelector("rect")?.setAttribute("width", width);
      // The library's animation would go on to overwrite the text of its own element.
      frame.querySelector("div")?.replaceWith(make("div", { className: "d3-flame-graph-label" }, ...this.label(drawnIn(frame), Number(width) - LABEL_MARGINS)));
    }
    holder.firstElementChild?.setAttribute("height", String(chart.height() - 2 * FRAME_HEIGHT));
    for (let at = this.cursor; !zoomed.parent && at && this.isStartUp(at.branch); at = at.children[0]) row++;
    holder.scrollTop = (row - ROWS_ABOVE) * FRAME_HEIGHT;
    this.point(this.cursor);
  }

  /** The name, and the line if there is room. @param {Drawn} drawn @param {number} room */
  label({ name, branch: { frame } }, room) {
    if (room < FRAME_HEIGHT) return [];
    const fits = (/** @type {string} */ text) => this.ruler.measureText(text).width <= room;
    return name === frame.name && fits(`${name} ${frame.at}`) ? [`${name} `, make("small", {}, frame.at)] : [fitted(name, fits)];
  }

  /** A function keeps its colour in every view. What is set aside has none. @param {Drawn} drawn */
  colour({ name, branch }) {
    if (branch.parent && this.wanted?.(branch.frame)) return "#c9a2ff";
    if (this.wanted || !branch.parent || /^\[.*\]$/.test(name) || pathTo(branch)[0].frame.is_set_aside) return "#c8cdd6";
    const hash = hashOf(name);
    return name.endsWith("_[k]") ? `hsl(${195 + (hash % 20)} 60% 74%)` : `hsl(${14 + (hash % 34)} 88% ${68 + (hash % 9)}%)`;
  }

  /** Puts the keyboard's cursor on a frame. @param {Drawn | null | undefined} drawn */
  point(drawn) {
    if (!drawn) return;
    const shown = part("flame").matches(":focus-visible");
    for (const frame of part("flame").querySelectorAll("g")) {
      if (frame.classList.toggle("cursor", shown && drawnIn(frame) === drawn)) frame.scrollIntoView({ block: "nearest" });
    }
    this.cursor = drawn;
    part("detail").textContent = this.describe(drawn.branch);
  }

  /** @param {KeyboardEvent} event */
  press(event) {
    const { cursor } = this;
    if (!cursor) return;
    const siblings = cursor.above?.children ?? [cursor];
    /** @type {Record<string, () => void>} */
    const actions = {
      ArrowUp: () => this.point(cursor.above),
      ArrowDown: () => this.point(cursor.children[0]),
      ArrowLeft: () => this.point(siblings[siblings.indexOf(cursor) - 1]),
      ArrowRight: () => this.point(siblings[siblings.indexOf(cursor) + 1]),
      Enter: () => this.zoom(cursor.branch),
    };
    // Alt and an arrow is the browser's Back.
    if (event.altKey || !Object.hasOwn(actions, event.key)) return;
    event.preventDefault();
    actions[event.key]();
  }
}

/** @param {Element} frame */
function drawnIn(frame) {
  return /** @type {Placed} */ (d3.select(frame).datum()).data;
}
