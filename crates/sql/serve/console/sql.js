// The SQL box. Its runs share one session on the server.

import * as api from "./api.js";
import { badge, element, field, h, note, onSubmit, problem, resultTable } from "./dom.js";
import { duration, message } from "./format.js";
import { mayKeep, remember, showHistory, showRelations } from "./sidebar.js";

const DRAFT = "noetl-sql";
const SESSION_ENDED = "08003";
const EXCERPT_CHARACTERS = 60;
const UNKNOWN = "the outcome is unknown: look at the data before you run it again.";

const box = field("sql-text");
/** @type {string | undefined} */
let session;
let requests = 0;
/** @type {AbortController | null} */
let running = null;

/** @param {...Child} cards */
const show = (...cards) => element("sql-results").replaceChildren(
  ...cards.filter(Boolean).map((content) => h("section", { class: "card" }, content)));

/** @param {SqlAnswer["transaction"]} state */
const showTransaction = (state) => element("sql-transaction").replaceChildren(
  ...state ? [badge(state), state === "open" ? " transaction: COMMIT or ROLLBACK ends it" : " transaction: ROLLBACK ends it"] : []);

/**
 * Selects the word at an error's place in the box, and returns its line with that word marked.
 * @param {string} text
 * @param {number} position In characters, from 1.
 */
function markPlace(text, position) {
  const before = [...text].slice(0, position - 1).join("");
  const [, word, rest] = /^("[^"\n]*"|[\p{L}\p{N}_$]+|.?)(.*)/u.exec(text.slice(before.length)) ?? ["", "", ""];
  const lines = before.split("\n");
  if (box.value === text) {
    // A browser scrolls to the caret only as the box takes the focus.
    box.blur();
    box.setSelectionRange(before.length, before.length);
    box.focus();
    box.setSelectionRange(before.length, before.length + word.length);
  }
  return h("pre", {}, `Line ${lines.length}: `, lines[lines.length - 1].slice(-EXCERPT_CHARACTERS),
    h("mark", {}, word || " "), rest.slice(0, EXCERPT_CHARACTERS));
}

/**
 * The error comes first, so that no result pushes it off the screen.
 * @param {string} text
 * @param {SqlAnswer} answer
 * @param {number} micros
 */
function showAnswer(text, { results = [], error, notices = [], warnings = [], transaction }, micros) {
  if (error?.sqlstate === SESSION_ENDED) session = undefined;
  showTransaction(transaction);
  const ran = results.length > 0 && note("The statements before it ran, with these results:");
  show(
    error && [problem(error.message), error.position ? markPlace(text, error.position) : null, ran],
    ...[...warnings, ...notices].map((said) => h("p", { class: "notice" }, said)),
    ...results.map((result) => result.columns ? resultTable("Result", result) : h("p", {}, result.tag)),
    !error && note(`Took ${duration(micros)}`));
}

async function run() {
  const text = box.value;
  if (running || !text.trim()) return;
  const { signal } = running = new AbortController();
  element("sql-cancel").hidden = false;
  show(note("Running…"));
  remember(text);
  let wasSent = false;
  try {
    // Opened by itself, so that even the first run has a number by which a repeat is known.
    if (!session) {
      const opened = await api.sql({ sql: "", session: "new" }, { signal });
      if (opened.error) throw new Error(opened.error.message);
      session = opened.session;
    }
    wasSent = true;
    const started = performance.now();
    const answer = await api.sql({ sql: text, session, number: ++requests }, { signal });
    showAnswer(text, answer, (performance.now() - started) * 1000);
    if (answer.results?.some((result) => !result.columns)) showRelations();
  } catch (error) {
    if (!wasSent || error instanceof api.SignInNeeded) show(problem(`Not run: ${message(error) || "sign in first"}.`));
    else show(problem(`${signal.aborted ? "Cancelled" : "The connection was lost"}, so ${UNKNOWN}`));
  }
  running = null;
  element("sql-cancel").hidden = true;
}

/** @param {string} text */
function setText(text) {
  if (box.value !== text) box.value = text;
  sessionStorage.setItem(DRAFT, mayKeep(text) ? text : "");
}

export function open() {
  box.focus();
  showHistory();
  showRelations();
}

/** Ends the session, which rolls its transaction back. */
export function close() {
  if (session) api.sql({ sql: "", session, close: true }, { keepalive: true }).catch(() => {});
  session = undefined;
  showTransaction(null);
}

/** For when someone else may use this tab next. */
export function clear() {
  close();
  setText("");
  show();
}

box.value = sessionStorage.getItem(DRAFT) ?? "";
box.addEventListener("input", () => setText(box.value));
box.addEventListener("keydown", (event) => {
  if (event instanceof KeyboardEvent && event.key === "Enter" && (event.ctrlKey || event.metaKey) && !event.repeat) run();
});
onSubmit("sql-form", run);
element("sql-cancel").addEventListener("click", () => running?.abort());
element("sql").addEventListener("click", ({ target }) => {
  if (!(target instanceof HTMLElement) || !target.dataset.sql) return;
  setText(target.dataset.sql);
  box.focus();
});
addEventListener("pagehide", close);
