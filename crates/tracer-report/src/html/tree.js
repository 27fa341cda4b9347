// Call trees over the page's stacks. A branch is computed only when it is wide enough to be seen.

/**
 * @typedef {{ name: string, value: number, parent: Branch | null, open: () => Branch[], children?: Branch[] }} Branch
 */

/** @param {Branch} branch */
function childrenOf(branch) {
  return (branch.children ??= branch.open().sort((a, b) => b.value - a.value || (a.name < b.name ? -1 : 1)));
}

class Stacks {
  /** @param {Page} page */
  constructor({ names, nodes }) {
    this.names = names;
    this.count = nodes.length / 2;
    this.parents = Uint32Array.from({ length: this.count }, (_, node) => node - nodes[2 * node]);
    this.nameOf = Uint32Array.from({ length: this.count }, (_, node) => nodes[2 * node + 1]);
    // Each node's children are a linked list that ends with zero.
    this.first = new Uint32Array(this.count);
    this.next = new Uint32Array(this.count);
    for (let node = 1; node < this.count; node++) {
      this.next[node] = this.first[this.parents[node]];
      this.first[this.parents[node]] = node;
    }
  }

  /** The top-down tree. @param {Float64Array} own The self value of each node. */
  outermostFirst(own) {
    const sums = own.slice();
    for (let node = this.count - 1; node > 0; node--) sums[this.parents[node]] += sums[node];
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
      const branch = { name: this.names[this.nameOf[node]], value: sums[node], parent, open };
      return branch;
    };
    return grow(0, null);
  }

  /** The bottom-up tree. @param {Float64Array} own */
  innermostFirst(own) {
    /** `reached` has pairs of the next node and the leaf. @type {(name: number, reached: number[], parent: Branch | null) => Branch} */
    const grow = (name, reached, parent) => {
      const open = () => {
        /** @type {Map<number, number[]>} */
        const callers = new Map();
        for (let at = 0; at < reached.length; at += 2) {
          const [node, leaf] = [reached[at], reached[at + 1]];
          if (node && !callers.get(this.nameOf[node])?.push(this.parents[node], leaf)) {
            callers.set(this.nameOf[node], [this.parents[node], leaf]);
          }
        }
        return [...callers].map(([caller, further]) => grow(caller, further, branch));
      };
      /** @type {Branch} */
      const branch = { name: this.names[name], value: 0, parent, open };
      for (let at = 1; at < reached.length; at += 2) branch.value += own[reached[at]];
      return branch;
    };
    /** @type {number[]} */
    const leaves = [];
    own.forEach((value, node) => value > 0 && leaves.push(node, node));
    return grow(0, leaves, null);
  }

  /** The total value of the stacks that pass through a wanted function. @param {Float64Array} own @param {(name: string) => boolean} wanted */
  through(own, wanted) {
    const named = this.names.map(wanted);
    const passes = new Uint8Array(this.count);
    let sum = 0;
    for (let node = 1; node < this.count; node++) {
      passes[node] = passes[this.parents[node]] | Number(named[this.nameOf[node]]);
      sum += passes[node] * own[node];
    }
    return sum;
  }
}
