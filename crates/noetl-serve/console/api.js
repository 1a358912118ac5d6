// The server's JSON routes. The token is kept for this tab only.

const TOKEN = "noetl-token";

export class TokenNeeded extends Error {}

export const hasToken = () => sessionStorage.getItem(TOKEN) !== null;

export const setToken = (token) => sessionStorage.setItem(TOKEN, token);

async function request(path, options = {}) {
  const headers = { "content-type": "application/json" };
  if (hasToken()) {
    const token = sessionStorage.getItem(TOKEN);
    // No header can carry other characters, and so no token has them.
    if (/[^ -~]/.test(token)) throw new TokenNeeded();
    headers.authorization = `Bearer ${token}`;
  }
  const response = await fetch(path, { ...options, headers });
  if (response.status === 401) throw new TokenNeeded();
  if (!response.headers.get("content-type")?.includes("json")) throw new Error(await response.text());
  return response.json();
}

async function get(path) {
  const answer = await request(path);
  if (answer.error) throw new Error(answer.error.message);
  return answer;
}

export const overview = () => get("api/overview");

export const plan = (pipeline, step) => get(`api/plan?${new URLSearchParams({ pipeline, step })}`);

// Answers with `results`, and with `error` if a statement failed.
export function sql(text, { parameters = [], maxRows = 1000, signal } = {}) {
  const body = JSON.stringify({ sql: text, parameters, max_rows: maxRows, text: true });
  return request("api/sql", { method: "POST", body, signal });
}

export const quoted = (name) => `"${name.replaceAll('"', '""')}"`;
