// Call trees over the page's stacks. A branch is computed only when it is wide enough to be seen.

/**
 * @typedef {object} Branch
 * @property {Frame} frame
 * @property {number} value
 * @property {Branch | null} parent
 * @property {(column: Float64Array) => number} sum Adds up another figure that each node has.
 * @property {() => Branch[]} open
 * @property {Branch[]} [children]
 */

const MAX_MATCHES = 500;

/** @param {Branch} branch */
function childrenOf(branch) {
  return (branch.children ??= branch.open().sort((a, b) => b.value - a.value || (a.frame.name < b.frame.name ? -1 : 1)));
}

/** The branches from the root, which is left out, to this one. @param {Branch} branch */
function pathTo(branch) {
  const path = [];
  for (let at = branch; at.parent; at = at.parent) path.push(at);
  return path.reverse();
}

/** @param {string} text */
function hashOf(text) {
  let hash = 0;
  for (let at = 0; at < text.length; at++) hash = (Math.imul(hash, 65_599) + text.charCodeAt(at)) >>> 0;
  return hash;
}

/** What stands for a frame in a link. @param {Frame} frame */
function keyOf({ name, full_name, at }) {
  return hashOf(`${full_name ?? name} ${at}`).toString(36);
}

class Stacks {
  /** @type {WeakMap<Float64Array, Float64Array>} */ totals = new WeakMap();

  /** @param {Page} page */
  constructor({ stacks: { frames, nodes } }) {
    this.frames = frames;
    this.count = nodes.length / 2;
    this.parents = Uint32Array.from({ length: this.count }, (_, node) => node - nodes[2 * node]);
    this.frameOf = Uint32Array.from({ length: this.count }, (_, node) => nodes[2 * node + 1]);
    // Each node's children are a linked list that ends with zero.
    this.first = new Uint32Array(this.count);
    this.next = new Uint32Array(this.count);
    for (let node = 1; node < this.count; node++) {
      this.next[node] = this.first[this.parents[node]];
      this.first[this.parents[node]] = node;
    }
    this.setAside = this.passing((frame) => frame.is_set_aside);
  }

  /** Each node's figure together with those of its descendants. @param {Float64Array} own */
  totalsOf(own) {
    const known = this.totals.get(own);
    if (known) return known;
    const sums = own.slice();
    for (let node = this.count - 1; node > 0; node--) sums[this.parents[node]] += sums[node];
    this.totals.set(own, sums);
    return sums;
  }

  /** The top-down tree. @param {Float64Array} own The self value of each node. */
  outermostFirst(own) {
    const sums = this.totalsOf(own);
    /** @type {(node: number, parent: Branch | null) => Branch} */
    const grow = (node, parent) => {
      const open = () => {
        const children = [];
        for (let child = this.first[node]; child; child = this.next[child]) {
          if (sums[child] > 0) children.push(grow(child, branch));
        }
        return children;
      };
      /** @type {Branch} */
      const branch = { frame: this.frames[this.frameOf[node]], value: sums[node], parent, open, sum: (column) => this.totalsOf(column)[node] };
      return branch;
    };
    return grow(0, null);
  }

  /** The bottom-up tree. @param {Float64Array} own */
  innermostFirst(own) {
    /** `reached` has pairs of the next node and the leaf. @type {(frame: number, reached: number[], parent: Branch | null) => Branch} */
    const grow = (frame, reached, parent) => {
      const open = () => {
        /** @type {Map<number, number[]>} */
        const callers = new Map();
        for (let at = 0; at < reached.length; at += 2) {
          const [node, leaf] = [reached[at], reached[at + 1]];
          if (node && !callers.get(this.frameOf[node])?.push(this.parents[node], leaf)) {
            callers.set(this.frameOf[node], [this.parents[node], leaf]);
          }
        }
        return [...callers].map(([caller, further]) => grow(caller, further, branch));
      };
      const sum = (/** @type {Float64Array} */ column) => reached.reduce((all, node, at) => all + (at % 2) * column[node], 0);
      /** @type {Branch} */
      const branch = { frame: this.frames[frame], value: sum(own), parent, open, sum };
      return branch;
    };
    /** @type {number[]} */
    const leaves = [];
    own.forEach((value, node) => value > 0 && leaves.push(node, node));
    return grow(0, leaves, null);
  }

  /** Marks the nodes whose stacks have a wanted frame. @param {(frame: Frame) => boolean} wanted */
  passing(wanted) {
    const [isWanted, passes] = [this.frames.map(wanted), new Uint8Array(this.count)];
    for (let node = 1; node < this.count; node++) passes[node] = passes[this.parents[node]] | Number(isWanted[this.frameOf[node]]);
    return passes;
  }

  /**
   * The paths to the wanted frames of the largest stacks, as keys.
   * @param {Float64Array} own @param {(frame: Frame) => boolean} wanted @param {boolean} inverted
   */
  pathsTo(own, wanted, inverted) {
    const passes = this.passing(wanted);
    const leaves = [...own.keys()].filter((node) => passes[node] && own[node] > 0).sort((a, b) => own[b] - own[a]);
    const paths = leaves.slice(0, MAX_MATCHES).map((leaf) => {
      const frames = [];
      for (let node = leaf; node; node = this.parents[node]) frames.push(this.frames[this.frameOf[node]]);
      if (!inverted) frames.reverse();
      return frames.slice(0, frames.findIndex(wanted) + 1).map(keyOf).join(".");
    });
    return [...new Set(paths)];
  }
}
