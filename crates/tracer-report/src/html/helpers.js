// Formats figures and creates elements. Text from a target only ever becomes a text node.

/** Formats a size as the text report does. @param {number} bytes */
function size(bytes) {
  if (bytes < 1024) return `${Math.round(bytes)} B`;
  const power = Math.floor(Math.log2(bytes) / 10);
  const value = bytes / 1024 ** power;
  return `${value.toFixed(Number(value < 99.95) + Number(value < 9.995))} ${"KMGTPE"[power - 1]}iB`;
}

/** @param {number} seconds */
function duration(seconds) {
  if (seconds < 1) return `${Number((seconds * 1000).toPrecision(3))} ms`;
  if (seconds < 120) return `${Number(seconds.toFixed(2))} s`;
  const minutes = Math.floor(seconds / 60);
  return seconds < 7200 ? `${minutes} min ${Math.floor(seconds % 60)} s` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

/** @param {number} value @param {string} noun */
function counted(value, noun) {
  return `${value.toLocaleString("en")} ${noun}${value === 1 ? "" : "s"}`;
}

/** @param {Table} table @param {string} unit @param {number} value */
function formatValue(table, unit, value) {
  const about = table.estimated ? "~" : "";
  if (table.has_blocks && unit === "blocks") return about + counted(value, "block");
  if (table.unit === "microseconds") return duration(value / 1e6);
  return table.unit === "bytes" ? about + size(value) : value.toLocaleString("en");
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
