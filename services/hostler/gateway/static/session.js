// Where the token is kept: for this tab or, if asked, for this browser.

const KEY = "hostler-token";
let token = attempt(() => sessionStorage.getItem(KEY) ?? localStorage.getItem(KEY));

/** A browser may forbid storage. The token then lasts until the page is left. */
function attempt(use) {
  try {
    return use();
  } catch {
    return null;
  }
}

export const currentToken = () => token;

export function keepToken(given, remember) {
  token = given;
  attempt(() => (remember ? localStorage : sessionStorage).setItem(KEY, given));
}

export function forgetToken() {
  for (const store of ["sessionStorage", "localStorage"]) {
    attempt(() => window[store].getItem(KEY) === token && window[store].removeItem(KEY));
  }
  token = null;
}

export function whenForgottenElsewhere(act) {
  addEventListener("storage", (event) => {
    if (event.key === KEY && event.oldValue === token && !event.newValue) act();
  });
}
