// The server's JSON routes. Who is signed in is kept for this tab only.

const ACCOUNT = "noetl-account";
// A server that is frozen keeps its connections open, so only time tells.
const POLL_TIMEOUT_MS = 3000;

export class SignInNeeded extends Error {}

/** @returns {Account | null} */
export const account = () => JSON.parse(sessionStorage.getItem(ACCOUNT) ?? "null");

/** @param {Account | null} next */
export const setAccount = (next) => sessionStorage.setItem(ACCOUNT, JSON.stringify(next));

/** @param {Account} account */
function authorization({ role, secret }) {
  if (role) return `Basic ${btoa(String.fromCodePoint(...new TextEncoder().encode(`${role}:${secret}`)))}`;
  // No header can carry other characters, and so no token has them.
  if (/[^ -~]/.test(secret)) throw new SignInNeeded();
  return `Bearer ${secret}`;
}

/**
 * @param {string} path
 * @param {object | null} body
 * @param {RequestInit} [options]
 */
async function request(path, body, options = {}) {
  const signedIn = account();
  const headers = { "content-type": "application/json", ...(signedIn && { authorization: authorization(signedIn) }) };
  const response = await fetch(path, { ...options, headers, ...(body && { method: "POST", body: JSON.stringify(body) }) });
  if (response.status === 401) throw new SignInNeeded();
  if (!response.headers.get("content-type")?.includes("json")) throw new Error(await response.text());
  return response.json();
}

/** @type {typeof request} */
async function succeed(path, body, options) {
  const answer = await request(path, body, options);
  if (answer.error) throw new Error(answer.error.message);
  return answer;
}

const polled = () => ({ signal: AbortSignal.timeout(POLL_TIMEOUT_MS) });

/** @returns {Promise<Overview>} */
export const overview = () => succeed("api/overview", null, polled());

/** @returns {Promise<string>} */
export const currentRole = async () =>
  (await succeed("api/sql", { sql: "SELECT current_user" }, polled())).results[0].rows[0][0];

/**
 * @param {string} pipeline
 * @param {string} step
 * @returns {Promise<Plan>}
 */
export const plan = (pipeline, step) => succeed(`api/plan?${new URLSearchParams({ pipeline, step })}`, null);

/** @param {object} action */
export const control = (action) => succeed("api/control", action);

/**
 * Answers with `results`, and with `error` if a statement failed.
 * @param {SqlRequest} body
 * @param {RequestInit} [options]
 * @returns {Promise<SqlAnswer>}
 */
export const sql = (body, options) => request("api/sql", { max_rows: 1000, text: true, ...body }, options);

/**
 * The rows of one query.
 * @param {string} text
 * @param {...string} parameters
 * @returns {Promise<SqlRows>}
 */
export const query = async (text, ...parameters) =>
  (await succeed("api/sql", { sql: text, parameters, text: true })).results[0];

/** @param {...string} names */
export const quoted = (...names) => names.map((name) => `"${name.replaceAll('"', '""')}"`).join(".");
