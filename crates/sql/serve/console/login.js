// Signing in and out: as the administrator with the token, or as a role with its password.

import * as api from "./api.js";
import { element, field, onSubmit } from "./dom.js";
import { message } from "./format.js";
import { forgetHistory } from "./sidebar.js";
import * as sql from "./sql.js";

const dialog = /** @type {HTMLDialogElement} */ (element("login"));

export const isOpen = () => dialog.open;

/** @param {string} refusal */
function ask(refusal) {
  Object.assign(element("login-error"), { textContent: refusal, hidden: !refusal });
  if (!dialog.open) dialog.showModal();
}

export const askAgain = () => ask(api.account() ? "The server no longer takes that password or token." : "");

function showAccount() {
  const account = api.account();
  element("account").textContent = account ? `Sign out ${account.role}`.trim() : "Sign in";
  document.body.classList.toggle("role", Boolean(account?.role));
}

async function signIn() {
  const role = field("role").value.trim();
  const secret = role ? field("secret").value : field("secret").value.trim();
  field("secret").value = "";
  sql.close();
  api.setAccount(role || secret ? { role, secret } : null);
  try {
    // A server with no token takes a name that it does not know for the administrator.
    if (await api.currentRole() !== role && role) throw new api.SignInNeeded();
    dialog.close();
  } catch (error) {
    api.setAccount(null);
    ask(error instanceof api.SignInNeeded ? "The server refused that." : `Not signed in: ${message(error)}.`);
  }
}

/** @param {() => void} changed Called when someone has signed in or out. */
export function start(changed) {
  onSubmit("login-form", () => signIn().then(showAccount).then(changed));
  element("account").addEventListener("click", () => {
    if (!api.account()) return ask("");
    sql.clear();
    forgetHistory();
    api.setAccount(null);
    // The pages still hold what the last account could see.
    location.reload();
  });
  showAccount();
}
