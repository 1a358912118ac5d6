// Beside the SQL box: the relations, and what was run before. Choosing one fills the box.

import * as api from "./api.js";
import { element, h, note, patch, problem } from "./dom.js";
import { message } from "./format.js";

const KEPT_STATEMENTS = 50;
const MAX_KEPT_CHARACTERS = 20000;

const historyKey = () => `noetl-history-${api.account()?.role ?? ""}`;

/** @returns {string[]} */
const history = () => JSON.parse(localStorage.getItem(historyKey()) ?? "[]");

/**
 * The browser keeps what it stores on disk, which is no place for a password.
 * @param {string} text
 */
export const mayKeep = (text) => text.length <= MAX_KEPT_CHARACTERS && !/password/i.test(text);

/** @type {(text: string, label: string) => Element} */
const choice = (text, label) => h("button", { type: "button", class: "choice", "data-sql": text, title: text }, label);

export function showHistory() {
  const entries = history().map((text) => choice(text, text));
  patch(element("history"), entries.length ? entries : [note("Nothing yet.")]);
}

/** @param {string} text */
export function remember(text) {
  if (!mayKeep(text)) return;
  const kept = [text, ...history().filter((other) => other !== text)].slice(0, KEPT_STATEMENTS);
  localStorage.setItem(historyKey(), JSON.stringify(kept));
  showHistory();
}

export const forgetHistory = () => localStorage.removeItem(historyKey());

/** @param {string[]} row */
function relation([schema, name, kind, columns]) {
  /** @type {{name: string, type: string}[]} */
  const listed = JSON.parse(columns);
  return h("details", {},
    h("summary", {}, `${schema}.${name}`),
    h("small", {}, kind),
    h("ul", {}, listed.map((column) => h("li", {}, column.name, " ", h("span", { class: "muted" }, column.type)))),
    choice(`SELECT * FROM ${api.quoted(schema, name)} LIMIT 100`, "Select its first rows"));
}

export async function showRelations() {
  const shown = await api.query(
    `SELECT schema_name, name, kind, columns FROM noetl.objects
     WHERE kind IN ('table', 'view', 'materialized view') AND schema_name NOT LIKE 'pg\\_%' ORDER BY 1, 2`,
  ).then(({ rows }) => rows.map((row) => relation(row.map(String))), (error) => [problem(message(error))]);
  element("relations").replaceChildren(...shown.length ? shown : [note("None yet.")]);
}
