// Builds and updates the page. Strings only ever become text nodes and attribute values, so users'
// data cannot turn into markup.

import * as format from "./format.js";

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== null && value !== undefined && value !== false) element.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) {
    if (child || child === 0) element.append(child);
  }
  return element;
}

export const h = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// Makes `parent` hold `children`, keeping the nodes that it has where it can. Focus, selection and
// scrolling then survive each refresh.
export function patch(parent, children) {
  const wanted = children.flat(Infinity).filter(Boolean);
  wanted.forEach((next, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(next);
    else if (old.nodeName !== next.nodeName) old.replaceWith(next);
    else if (old.nodeType === Node.TEXT_NODE) {
      if (old.data !== next.data) old.data = next.data;
    } else {
      for (const name of old.getAttributeNames()) {
        if (!next.hasAttribute(name)) old.removeAttribute(name);
      }
      for (const { name, value } of next.attributes) {
        if (old.getAttribute(name) !== value) old.setAttribute(name, value);
      }
      patch(old, [...next.childNodes]);
    }
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

export const card = (title, ...children) =>
  h("section", { class: "card" }, h("h2", {}, title), children);

export const note = (text) => h("p", { class: "muted" }, text);

export const problem = (text) => h("p", { class: "error" }, text);

export const badge = (word) => h("span", { class: `badge ${word}` }, word);

// Each column is a title, or `{title, hint, number}`. Numbers are aligned right.
export function table(label, columns, rows) {
  const align = (index) => ({ class: columns[index].number && "number" });
  const head = columns.map((column, index) =>
    h("th", { scope: "col", ...align(index) },
      column.title ?? column, column.hint && h("small", {}, column.hint)));
  const body = rows.map((row) => h("tr", {}, row.map((cell, index) => h("td", align(index), cell))));
  return h("div", { class: "scroll", tabindex: 0, role: "region", "aria-label": label },
    h("table", {}, h("thead", {}, h("tr", {}, head)), h("tbody", {}, body)));
}

export const numeric = (title) => ({ title, number: true });

const NUMBER_TYPE = /^(smallint|integer|bigint|real|double precision|numeric(\(.*\))?)$/;
const MAX_CELL_CHARACTERS = 2000;

// One result of /api/sql.
export function resultTable(label, result) {
  const columns = result.columns.map(({ name, type }) =>
    ({ title: name, hint: type, number: NUMBER_TYPE.test(type) }));
  const cell = (value) => {
    if (value === null) return h("i", { class: "muted" }, "NULL");
    return value.length > MAX_CELL_CHARACTERS ? `${value.slice(0, MAX_CELL_CHARACTERS)}…` : value;
  };
  const count = format.rows(result.rows.length);
  return [
    table(label, columns, result.rows.map((row) => row.map(cell))),
    note(result.truncated ? `The first ${count}` : count),
  ];
}
