// Signing in through the identity provider. The server redeems the code, and keeps the login fresh.

import { keepToken, request, send } from "./api.js";

const ATTEMPT = "tidelane-login-attempt";
const LOGIN = "tidelane-login";

export const providers = () => send("api/v1/login").catch(() => []);

export async function leaveFor(provider, forGood) {
  const { url, ...attempt } = await send("api/v1/login/start", { provider, back_to: "dashboard" });
  sessionStorage.setItem(ATTEMPT, JSON.stringify({ ...attempt, forGood, page: location.hash }));
  location.assign(url);
}

export const isBack = () => location.hash.startsWith("#state=");

/** Only the tab that began a login can finish it, so no link signs a reader in as someone else. */
export async function finish() {
  const answer = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  const { state, handle, forGood, page } = JSON.parse(sessionStorage.getItem(ATTEMPT)) ?? {};
  sessionStorage.removeItem(ATTEMPT);
  history.replaceState(null, "", page || "#/");
  if (state !== answer.state) throw new Error("this sign-in was begun elsewhere. Start again.");
  if (answer.error) throw new Error(`the identity provider refused: ${answer.error}`);
  const { id, token } = await send("api/v1/login/finish", { state, handle, code: answer.code });
  keepToken(token, forGood);
  (forGood ? localStorage : sessionStorage).setItem(LOGIN, id);
}

/** A token that was typed, or came in a link, is still in use elsewhere and is not revoked. */
export async function end() {
  const id = sessionStorage.getItem(LOGIN) ?? localStorage.getItem(LOGIN);
  for (const storage of [sessionStorage, localStorage]) storage.removeItem(LOGIN);
  if (id) await request(`api/v1/tokens/${id}`, { method: "DELETE" }).catch(() => {});
}
