// Builds and updates the page. Strings only ever become text nodes and attribute values, so users'
// data cannot turn into markup.

import * as format from "./format.js";

/** @param {string} id */
export const element = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/** @param {string} id */
export const field = (id) => /** @type {HTMLInputElement | HTMLTextAreaElement} */ (element(id));

/**
 * @param {string} id
 * @param {() => void} action
 */
export function onSubmit(id, action) {
  element(id).addEventListener("submit", (event) => {
    event.preventDefault();
    action();
  });
}

/**
 * @param {Child} child
 * @returns {(Node | string)[]}
 */
function flatten(child) {
  if (Array.isArray(child)) return child.flatMap(flatten);
  if (typeof child === "number") return [String(child)];
  return child ? [child] : [];
}

/**
 * @param {Element} element
 * @param {Attributes} attributes
 * @param {Child[]} children
 */
function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== null && value !== undefined && value !== false) element.setAttribute(name, String(value));
  }
  for (const child of flatten(children)) element.append(child);
  return element;
}

/**
 * @param {string} tag
 * @param {Attributes} [attributes]
 * @param {...Child} children
 */
export const h = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);

/**
 * @param {string} tag
 * @param {Attributes} [attributes]
 * @param {...Child} children
 */
export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/**
 * Makes `parent` hold `wanted`, keeping the nodes that it has where it can. Focus, selection and
 * scrolling then survive each refresh.
 * @param {Element} parent
 * @param {Node[]} wanted
 */
export function patch(parent, wanted) {
  wanted.forEach((next, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(next);
    else if (old.nodeName !== next.nodeName) old.replaceWith(next);
    else if (old instanceof Element && next instanceof Element) {
      for (const name of old.getAttributeNames()) {
        if (!next.hasAttribute(name)) old.removeAttribute(name);
      }
      for (const { name, value } of next.attributes) {
        if (old.getAttribute(name) !== value) old.setAttribute(name, value);
      }
      patch(old, [...next.childNodes]);
    } else if (old.nodeValue !== next.nodeValue) old.nodeValue = next.nodeValue;
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild?.remove();
}

/**
 * @param {string} title
 * @param {...Child} children
 */
export const card = (title, ...children) =>
  h("section", { class: "card" }, h("h2", {}, title), children);

/** @param {string} text */
export const note = (text) => h("p", { class: "muted" }, text);

/** @param {string} text */
export const problem = (text) => h("p", { class: "error" }, text);

/** @param {string} word */
export const badge = (word) => h("span", { class: `badge ${word}` }, word);

/** @param {([string, Child] | false)[]} pairs */
export const facts = (pairs) => h("dl", { class: "facts" },
  pairs.map((pair) => pair && h("div", {}, h("dt", {}, pair[0]), h("dd", {}, pair[1]))));

/**
 * A button that asks the server for something. `main.js` handles its click.
 * @param {string} label
 * @param {{action: string} & Record<string, string | number>} request
 * @param {string} done What to say once the server has agreed.
 * @param {string} [question] What to ask first.
 */
export const control = (label, request, done, question) => h("button",
  { type: "button", "data-control": JSON.stringify(request), "data-done": done, "data-question": question },
  label);

/**
 * Numbers are aligned right.
 * @param {string} label
 * @param {(string | TableColumn)[]} titles
 * @param {Child[][]} rows
 */
export function table(label, titles, rows) {
  /** @type {TableColumn[]} */
  const columns = titles.map((title) => typeof title === "string" ? { title } : title);
  /** @param {number} index */
  const align = (index) => ({ class: columns[index].number && "number" });
  const head = columns.map((column, index) =>
    h("th", { scope: "col", ...align(index) },
      column.title, column.hint && h("small", {}, column.hint)));
  const body = rows.map((row) => h("tr", {}, row.map((cell, index) => h("td", align(index), cell))));
  return h("div", { class: "scroll", tabindex: 0, role: "region", "aria-label": label },
    h("table", {}, h("thead", {}, h("tr", {}, head)), h("tbody", {}, body)));
}

/** @param {string} title */
export const numeric = (title) => ({ title, number: true });

const NUMBER_TYPE = /^(smallint|integer|bigint|real|double precision|numeric(\(.*\))?)$/;
const MAX_CELL_CHARACTERS = 2000;

/**
 * One result of /api/sql.
 * @param {string} label
 * @param {SqlRows} result
 */
export function resultTable(label, result) {
  const columns = result.columns.map(({ name, type }) =>
    ({ title: name, hint: type, number: NUMBER_TYPE.test(type) }));
  /** @param {string | null} value */
  const cell = (value) => {
    if (value === null) return h("i", { class: "muted" }, "NULL");
    const shown = value.length > MAX_CELL_CHARACTERS ? `${value.slice(0, MAX_CELL_CHARACTERS)}…` : value;
    return h("div", { class: "value" }, shown);
  };
  const count = format.rows(result.rows.length);
  return [
    table(label, columns, result.rows.map((row) => row.map(cell))),
    note(result.truncated ? `The first ${count}` : count),
  ];
}
