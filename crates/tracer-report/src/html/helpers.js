// Formats figures and creates elements. Text from a target only ever becomes a text node.

/** Formats a size as the text report does. @param {number} bytes */
function size(bytes) {
  if (bytes < 1024) return `${Math.round(bytes)} B`;
  const power = Math.floor(Math.log2(bytes) / 10);
  const value = bytes / 1024 ** power;
  return `${value.toFixed(Number(value < 99.95) + Number(value < 9.995))} ${"KMGTPE"[power - 1]}iB`;
}

/** @param {number} milliseconds */
function duration(milliseconds) {
  if (milliseconds < 1000) return `${Number(milliseconds.toPrecision(3))} ms`;
  if (milliseconds < 120_000) return `${Number((milliseconds / 1000).toFixed(3))} s`;
  const seconds = Math.round(milliseconds / 1000);
  const parts = [`${Math.floor(seconds / 3600)} h`, `${Math.floor(seconds / 60) % 60} min`, `${seconds % 60} s`];
  return parts.filter((it) => !it.startsWith("0")).join(" ");
}

/** @param {number} value @param {string} noun */
function counted(value, noun) {
  return `${value.toLocaleString("en")} ${noun}${value === 1 ? "" : "s"}`;
}

/** @param {Table} table @param {string} unit @param {number} value */
function formatValue(table, unit, value) {
  const about = table.estimated ? "~" : "";
  if (table.has_blocks && unit === "blocks") return about + counted(value, "block");
  if (table.unit === "microseconds") return about + duration(value < 120e6 ? Number((value / 1000).toPrecision(3)) : value / 1000);
  return about + (table.unit === "bytes" ? size(value) : value.toLocaleString("en"));
}

/**
 * The 95% interval of an estimate, as `Amount::interval` computes it.
 * @param {number} bytes @param {number} seen @param {number} variance @param {number} mean
 */
function interval(bytes, seen, variance, mean) {
  /** @type {(middle: number, spread: number, z: number) => number} */
  const quantile = (middle, spread, z) => {
    const ninth = Math.min(spread / (9 * middle ** 2), z > 0 ? 0.9 : Infinity);
    return middle > 0 ? middle * Math.max(1 - ninth + z * Math.sqrt(ninth), 0) ** 3 : 0;
  };
  const [low, high] = [quantile(bytes - seen, variance, -1.959964), quantile(bytes - seen + mean, variance + mean ** 2, 1.959964)];
  return [Math.min(seen + Math.floor(low), bytes), Math.max(seen + Math.ceil(high), bytes)];
}

/** Leaves whole words out of a name until it fits, first its scopes and then its end. @param {string} name @param {(text: string) => boolean} fits */
function fitted(name, fits) {
  const scopes = name.split(/(?=::)/);
  const tails = scopes.map((_, at) => (at ? "…" : "") + scopes.slice(at).join(""));
  const words = scopes[scopes.length - 1].replace("::", "").split(/(?<=[^\p{L}\d])|(?<=\p{Ll})(?=\p{Lu})/u);
  const heads = words.map((_, at) => words.slice(0, words.length - at).join("") + (at ? "…" : ""));
  return [...tails, ...heads].find(fits) ?? "";
}

/** @param {number} part @param {number} whole */
function percent(part, whole) {
  return `${Number(((100 * part) / (whole || 1)).toPrecision(3))}%`;
}

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag @param {Partial<HTMLElementTagNameMap[Tag]>} properties @param {(Node | string)[]} children
 */
function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

/** @param {string} id */
const part = (id) => /** @type {HTMLElement} */ (document.getElementById(id));
/** @param {string} id */
const field = (id) => /** @type {HTMLInputElement} */ (part(id));
