import { request } from "./api.js";
import { h, render } from "./dom.js";
import { keepToken } from "./session.js";
import { capital } from "./text.js";

export function signInPage(root, why, done) {
  let asking = false;

  async function submit(event) {
    event.preventDefault();
    const [, field, remember] = event.target.elements;
    const token = field.value.trim();
    if (!/^[ -~]+$/.test(token)) return paint("that is not a token");
    if (asking) return;
    asking = true;
    try {
      await request("v1/whoami", { token });
    } catch (error) {
      asking = false;
      return paint(error.message);
    }
    keepToken(token, remember.checked);
    done();
  }

  function paint(problem) {
    // The field has no name, so that no browser can put it into an address.
    const field = { type: "password", required: true, autocomplete: "current-password" };
    const form = h(
      "form.card",
      { onsubmit: submit },
      h("h1.brand", h("img", { src: "static/icon.svg", alt: "" }), "Sign in to Hostler"),
      h("input", { hidden: true, autocomplete: "username", value: "hostler" }),
      h("label.field", "Token", h("input", field)),
      h("label.check", h("input", { type: "checkbox" }), "Remember on this browser"),
      problem && h("p.note.bad", { role: "alert" }, `${capital(problem)}.`),
      h("button.primary", "Sign in"),
      h(
        "p.quiet",
        [
          "An admin makes yours with ",
          h("code", "hostler token create NAME"),
          ". The cluster's own is the file ",
        ],
        [h("code", "token"), " in its directory."],
      ),
    );
    render(root, h("main.signin", form));
  }

  paint(why);
  root.querySelector("[type=password]").focus();
}
