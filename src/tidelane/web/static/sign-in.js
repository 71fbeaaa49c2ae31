import { keepToken } from "./api.js";
import { h } from "./dom.js";
import { capital } from "./format.js";

export function signIn(problem, done, providers, leaveFor) {
  function onsubmit(event) {
    event.preventDefault();
    const { token, stay } = event.target.elements;
    keepToken(token.value.trim(), stay.checked);
    done();
  }
  return h("form.card.sign-in", { onsubmit },
    h("div.brand", h("img", { src: "assets/icon.svg", alt: "" }), h("h1", "Sign in to Tidelane")),
    problem && h("p.note.bad", { role: "alert" }, capital(problem)),
    providers.length > 0 && h("div.providers", providers.map((name) =>
      h("button.primary", { type: "button", onclick: ({ target }) => leaveFor(name, target.form.elements.stay.checked) }, `Continue with ${name}`),
    )),
    h("label", "Token", h("input", { name: "token", type: "password", required: true, autocomplete: "off" })),
    h("label.row.soft", h("input", { name: "stay", type: "checkbox" }), "Stay signed in on this browser"),
    h("button", { class: providers.length ? null : "primary" }, "Sign in"),
    h("p.soft", "Where the command line works, ", h("code", "tidelane dashboard"), " prints a link that signs you in. Otherwise ask an admin for a token."),
  );
}
