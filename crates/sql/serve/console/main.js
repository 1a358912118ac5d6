// Routing, the refresh loop, the buttons that act on a pipeline, and the theme.

import * as api from "./api.js";
import * as cluster from "./cluster.js";
import { element, h, patch } from "./dom.js";
import { message } from "./format.js";
import * as health from "./health.js";
import * as lineage from "./lineage.js";
import * as login from "./login.js";
import * as pipelines from "./pipelines.js";
import { record } from "./samples.js";
import * as sql from "./sql.js";

const REFRESH_MS = 1000;
/** @type {Record<string, Page>} */
const POLLED = { pipelines, health, lineage, cluster };
const PAGES = [...Object.keys(POLLED), "sql"];
const THEME = "noetl-theme";

/** @type {Overview | null} */
let overview = null;
/** @type {(value?: unknown) => void} */
let wake = () => {};
let isLoading = false;
let loadFailure = "";

// `#/pipelines/<pipeline>/<step>`, or `#/<page>`. A role may use only SQL.
function route() {
  const [page, ...names] = location.hash.split("/").slice(1);
  if (api.account()?.role) return { page: "sql", names: [] };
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
  if (overview && page in POLLED) patch(element(page), POLLED[page].render(overview, names));
}

/** @param {string} failure Empty if the page is current. */
function showConnection(failure) {
  document.body.classList.toggle("stale", Boolean(failure));
  patch(element("connection"), [h("span", { class: failure ? "lost" : "live" }, failure ? `Not updating: ${failure}` : "Live")]);
}

// Nothing waits for this, so that a slow query does not hide a server that has stopped.
async function load() {
  const { page, names } = route();
  if (isLoading || !overview) return;
  isLoading = true;
  loadFailure = await POLLED[page]?.load?.(overview, names).then(() => "", message) ?? "";
  isLoading = false;
  render();
}

async function refresh() {
  try {
    if (api.account()?.role) await api.currentRole();
    else record(overview = await api.overview());
    showConnection(loadFailure);
    render();
    load();
  } catch (error) {
    if (error instanceof api.SignInNeeded) login.askAgain();
    showConnection(message(error) || "sign in");
  }
}

function navigate() {
  element("outcome").hidden = true;
  render();
  if (route().page === "sql" && !login.isOpen()) sql.open();
  load();
}

/** @param {HTMLButtonElement} button */
async function act(button) {
  const { control = "", done, question } = button.dataset;
  if (question && !confirm(question)) return;
  const [textContent, className] = await api.control(JSON.parse(control))
    .then(() => [done, "notice"], (error) => [message(error), "error"]);
  Object.assign(element("outcome"), { textContent, className, hidden: false });
  wake();
}

document.addEventListener("click", (event) => {
  if (!(event.target instanceof HTMLButtonElement)) return;
  // The first click's work may be over before the second of a double click.
  if (event.detail > 1) event.preventDefault();
  else if (event.target.dataset.control) act(event.target);
});

const root = document.documentElement;
root.dataset.theme = localStorage.getItem(THEME) ?? "";
element("theme").addEventListener("click", () => {
  const { theme } = root.dataset;
  const dark = theme ? theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  root.dataset.theme = dark ? "light" : "dark";
  localStorage.setItem(THEME, root.dataset.theme);
});

addEventListener("hashchange", navigate);
login.start(() => {
  navigate();
  wake();
});

navigate();
for (;;) {
  if (!document.hidden && !login.isOpen()) await refresh();
  await new Promise((resolve) => {
    wake = resolve;
    setTimeout(resolve, REFRESH_MS);
  });
}
