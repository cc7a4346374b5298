// Signing in again over a form that has input, which the sign-in page would replace.

import { holdRequests, request, token } from "./api.js";
import { h } from "./dom.js";
import { text } from "./fields.js";
import { hasInput, openDialog } from "./forms.js";

let isAsking = false;

/**
 * For when a sign-in has ended. Only the same user may carry on with what is on the page.
 * @param {string | null | undefined} username
 * @param {() => void} startOver Shows the sign-in page.
 */
export function signInAgain(username, startOver) {
  if (isAsking) return;
  if (!username || !token.get() || !hasInput(document)) return startOver();
  isAsking = true;
  token.set(null);
  const password = text("password", "Password", "", {
    attributes: { required: true, type: "password", autocomplete: "current-password" },
  });
  const about = [
    "The sign-in of ",
    h("strong", "", username),
    " has ended. Sign in again to keep what you have typed.",
  ];
  const dialog = openDialog("Sign In Again", h("div", "stack", h("p", "question", about), password.node), {
    label: "Sign In",
    async run() {
      /** @type {{ token: string }} */
      const granted = await request("POST", "v5/login", { body: { username, password: password.read() } });
      token.set(granted.token);
    },
  });
  holdRequests(
    new Promise((resume) =>
      dialog.addEventListener("close", () => {
        isAsking = false;
        if (!token.get()) startOver();
        resume();
      }),
    ),
  );
}
