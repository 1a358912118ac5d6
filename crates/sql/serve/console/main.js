// Routing, the refresh loop, the SQL box, the token and the theme.

import * as api from "./api.js";
import * as cluster from "./cluster.js";
import { h, note, patch, problem, resultTable } from "./dom.js";
import { duration } from "./format.js";
import * as pipelines from "./pipelines.js";

const REFRESH_MS = 1000;
const PAGES = ["pipelines", "sql", "cluster"];
const THEME = "noetl-theme";

/** @param {string} id */
const element = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/** @param {string} id */
const field = (id) => /** @type {HTMLInputElement | HTMLTextAreaElement} */ (element(id));

/** @param {unknown} error */
const messageOf = (error) => error instanceof Error ? error.message : String(error);

const login = /** @type {HTMLDialogElement} */ (element("login"));
/** @type {Overview | null} */
let overview = null;
/** @type {(value?: unknown) => void} */
let wake = () => {};
let navigated = false;

// `#/pipelines/<pipeline>/<step>`, `#/sql` or `#/cluster`.
function route() {
  const [page, ...names] = location.hash.split("/").slice(1);
  try {
    if (PAGES.includes(page)) return { page, names: names.map(decodeURIComponent) };
  } catch {
    // A mangled link opens the first page.
  }
  return { page: PAGES[0], names: [] };
}

function render() {
  const { page, names } = route();
  for (const name of PAGES) {
    element(name).hidden = name !== page;
    const link = document.querySelector(`header a[href="#/${name}"]`);
    if (link) link.ariaCurrent = name === page ? "page" : null;
  }
  const view = { pipelines, cluster }[page];
  if (view && overview) patch(element(page), view.render(overview, names));
}

/**
 * @param {string} text
 * @param {boolean} good
 */
function showConnection(text, good) {
  patch(element("connection"), [h("span", { class: good ? "live" : "lost" }, text)]);
}

function askForToken() {
  element("login-error").hidden = !api.hasToken();
  login.showModal();
}

async function refresh() {
  try {
    overview = await api.overview();
    pipelines.record(overview);
    showConnection("Live", true);
    const { page, names } = route();
    render();
    if (page === "pipelines") await pipelines.load(overview, names);
    render();
  } catch (error) {
    if (error instanceof api.TokenNeeded) askForToken();
    else showConnection(`Not updating: ${messageOf(error)}`, false);
  }
}

/** @type {AbortController | null} */
let running = null;

async function runSql() {
  if (running) return;
  running = new AbortController();
  element("sql-cancel").hidden = false;
  /** @param {...Child} cards */
  const show = (...cards) =>
    element("sql-results").replaceChildren(...cards.map((c) => h("section", { class: "card" }, c)));
  show(note("Running…"));
  const started = performance.now();
  try {
    const { results = [], error } = await api.sql(field("sql-text").value, { signal: running.signal });
    const cards = results.map((result) => result.columns ? resultTable("Result", result) : h("p", {}, result.tag));
    const took = note(`Took ${duration((performance.now() - started) * 1000)}`);
    show(...cards, error ? problem(error.message) : took);
  } catch (error) {
    if (error instanceof api.TokenNeeded) askForToken();
    const cancelled = "Cancelled. A write that was handed over already still commits.";
    show(problem(running.signal.aborted ? cancelled : messageOf(error) || "Not run."));
  }
  running = null;
  element("sql-cancel").hidden = true;
}

/**
 * @param {string} id
 * @param {() => void} action
 */
function onSubmit(id, action) {
  element(id).addEventListener("submit", (event) => {
    event.preventDefault();
    action();
  });
}

onSubmit("sql-form", runSql);
element("sql-cancel").addEventListener("click", () => running?.abort());
element("sql-text").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) runSql();
});

onSubmit("login-form", () => {
  api.setToken(field("token").value.trim());
  field("token").value = "";
  login.close();
  wake();
});

const root = document.documentElement;
root.dataset.theme = localStorage.getItem(THEME) ?? "";
element("theme").addEventListener("click", () => {
  const { theme } = root.dataset;
  const dark = theme ? theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  root.dataset.theme = dark ? "light" : "dark";
  localStorage.setItem(THEME, root.dataset.theme);
});

addEventListener("hashchange", () => {
  render();
  if (route().page === "sql") element("sql-text").focus();
  navigated = true;
  wake();
});

render();
for (;;) {
  if (!document.hidden && !login.open) await refresh();
  if (navigated) {
    navigated = false;
    continue;
  }
  await new Promise((resolve) => {
    wake = resolve;
    setTimeout(resolve, REFRESH_MS);
  });
  navigated = false;
}
