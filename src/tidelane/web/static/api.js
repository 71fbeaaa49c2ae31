// Calls to the server. The token goes in a header, never in a cookie, so no other site can use it.

const KEY = "tidelane-token";

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const token = () => sessionStorage.getItem(KEY) ?? localStorage.getItem(KEY);

export function keepToken(value, forGood) {
  forgetToken();
  (forGood ? localStorage : sessionStorage).setItem(KEY, value);
}

export function forgetToken() {
  sessionStorage.removeItem(KEY);
  localStorage.removeItem(KEY);
}

export function queryString(values) {
  const given = Object.entries(values).filter(([, value]) => value != null && value !== "");
  return given.length ? `?${new URLSearchParams(given)}` : "";
}

/** Paths are relative, so the dashboard also works below a proxy's prefix. */
export async function request(path, options = {}) {
  if (!/^[!-~]+$/.test(token() ?? "")) throw new Refusal(401, "that is not a token.");
  const headers = { Authorization: `Bearer ${token()}` };
  return answerTo(path, { ...options, headers });
}

/** For the routes of a login, which take no token. */
export async function send(path, body) {
  const posting = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  return (await answerTo(path, body && posting)).json();
}

async function answerTo(path, options) {
  const response = await fetch(path, { signal: AbortSignal.timeout(30_000), ...options });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  throw new Refusal(response.status, body.error ?? `the server answered ${response.status}.`);
}

export async function get(path, query = {}) {
  return (await request(path + queryString(query))).json();
}

export function post(path) {
  return request(path, { method: "POST" });
}
