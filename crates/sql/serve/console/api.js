// The server's JSON routes. The token is kept for this tab only.

const TOKEN = "noetl-token";

export class TokenNeeded extends Error {}

export const hasToken = () => sessionStorage.getItem(TOKEN) !== null;

/** @param {string} token */
export const setToken = (token) => sessionStorage.setItem(TOKEN, token);

/**
 * @param {string} path
 * @param {RequestInit} [options]
 */
async function request(path, options = {}) {
  /** @type {Record<string, string>} */
  const headers = { "content-type": "application/json" };
  const token = sessionStorage.getItem(TOKEN);
  if (token !== null) {
    // No header can carry other characters, and so no token has them.
    if (/[^ -~]/.test(token)) throw new TokenNeeded();
    headers.authorization = `Bearer ${token}`;
  }
  const response = await fetch(path, { ...options, headers });
  if (response.status === 401) throw new TokenNeeded();
  if (!response.headers.get("content-type")?.includes("json")) throw new Error(await response.text());
  return response.json();
}

/** @param {string} path */
async function get(path) {
  const answer = await request(path);
  if (answer.error) throw new Error(answer.error.message);
  return answer;
}

/** @returns {Promise<Overview>} */
export const overview = () => get("api/overview");

/**
 * @param {string} pipeline
 * @param {string} step
 * @returns {Promise<Plan>}
 */
export const plan = (pipeline, step) => get(`api/plan?${new URLSearchParams({ pipeline, step })}`);

/**
 * Answers with `results`, and with `error` if a statement failed.
 * @param {string} text
 * @param {{parameters?: string[], maxRows?: number, signal?: AbortSignal}} [options]
 * @returns {Promise<SqlAnswer>}
 */
export function sql(text, { parameters = [], maxRows = 1000, signal } = {}) {
  const body = JSON.stringify({ sql: text, parameters, max_rows: maxRows, text: true });
  return request("api/sql", { method: "POST", body, signal });
}

/** @param {string} name */
export const quoted = (name) => `"${name.replaceAll('"', '""')}"`;
