// The card of the chosen step: how it is doing, its rows, those that it set aside, and its plan.

import * as api from "./api.js";
import { charts, line } from "./chart.js";
import { badge, control, facts, h, note, problem, resultTable } from "./dom.js";
import { bytes, compact, count, duration, message, percent, rows } from "./format.js";
import { lastError } from "./health.js";

const PREVIEW_ROWS = 100;

/** @type {Detail | null} */
let detail = null;

/**
 * @param {string} text
 * @param {...string} parameters
 * @returns {Promise<SqlRows | string>} The rows, or why there are none.
 */
const firstRows = (text, ...parameters) => api.query(`${text} LIMIT ${PREVIEW_ROWS + 1}`, ...parameters).then(
  (all) => ({ ...all, rows: all.rows.slice(0, PREVIEW_ROWS), truncated: all.rows.length > PREVIEW_ROWS }),
  message);

/**
 * Fetches the plan whenever the pipeline's has changed, and the rows after each commit.
 * @param {Pipeline} pipeline
 * @param {ShownStep} step
 */
export async function load({ name, schema, revision, epoch }, step) {
  const same = detail?.link === step.link && detail.revision === revision ? detail : null;
  const isCurrent = same?.epoch === epoch && same.setAsideCount === step.setAside;
  if (isCurrent && typeof same.rows !== "string" && typeof same.setAside !== "string") return;
  const [plan, stored, setAside] = await Promise.all([
    same?.plan ?? api.plan(name, step.name),
    step.stored ? firstRows(`SELECT * FROM ${api.quoted(schema, step.name)}`) : null,
    step.setAside
      ? firstRows("SELECT message, row_data, copies FROM noetl.set_aside WHERE pipeline = $1 AND step = $2", name, step.name)
      : null,
  ]);
  detail = { link: step.link, revision, epoch, plan, rows: stored, setAside, setAsideCount: step.setAside };
}

/** @type {(label: string, found: SqlRows | string) => Child} */
const preview = (label, found) => typeof found === "string" ? problem(found) : resultTable(label, found);

/** @type {(label: string, text: string) => Child} */
const code = (label, text) => text && [h("h3", {}, label), h("pre", { tabindex: 0 }, text)];

/**
 * @param {Pipeline} pipeline
 * @param {ShownStep} step
 */
export function render({ revision }, step) {
  const loaded = detail?.link === step.link && detail.revision === revision ? detail : null;
  const names = { pipeline: step.pipeline, step: step.name };
  const connects = step.kind === "source" || step.kind === "sink";
  const isFailing = step.state === "failed" || step.state === "retrying";
  /** @type {[string, Child][]} */
  const drawn = [
    ["Rows out a second", line(step.samples.map((sample) => sample.rate), compact)],
    connects
      ? ["Lag", line(step.samples.map((sample) => sample.lagMicros), duration)]
      : ["Share of a core", line(step.samples.map((sample) => sample.cores), percent)],
  ];
  return h("section", { class: "card", id: "step" },
    h("div", { class: "title" },
      h("h2", {}, step.name), badge(step.kind), (connects || isFailing) && badge(step.state),
      step.refreshable && control("Refresh", { action: "refresh", ...names },
        `${step.fullName} is being read again.`, `Read all of ${step.fullName} from its source again?`),
      facts([
        ["Rows in", count(step.rows_in)],
        ["Rows out", count(step.rows_out)],
        ["Back-pressure", percent(step.back_pressure)],
        connects && ["Lag", `${duration(step.lag_micros)}${step.lag_bytes ? `, ${bytes(step.lag_bytes)}` : ""}`],
        ["CPU", duration(step.cpu_micros)],
        ["State", bytes(step.state_bytes)],
      ])),
    loaded?.plan.place && h("p", {}, step.kind === "sink" ? "Writes to " : "Reads from ", h("code", {}, loaded.plan.place)),
    step.last_error && h("p", { class: isFailing ? "error" : "muted" }, "Last error: ", lastError(step)),
    charts(drawn),
    step.setAside ? h("div", { id: "set-aside" },
      h("div", { class: "title" },
        h("h3", {}, `${rows(step.setAside)} set aside`),
        control("Retry", { action: "retry", ...names }, `${step.fullName} tries its rows again as soon as it runs.`)),
      loaded?.setAside && preview("Rows set aside", loaded.setAside)) : null,
    loaded ? h("div", { class: "columns" },
      loaded.rows && h("div", {}, h("h3", {}, "Rows"), preview("Rows", loaded.rows)),
      h("div", {}, code("Query", loaded.plan.query), code("Plan", loaded.plan.plan))) : note("Loading…"));
}
