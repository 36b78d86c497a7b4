// What surrounds every view: the navigation, whose key is in use, and the warning that nothing answers.

import { address } from "./address.js";
import { h } from "./dom.js";
import { time } from "./format.js";
import { SECTIONS, viewOf } from "./views/index.js";

const ROLES = {
  use: "call models, submit workflows and read their records",
  approve: "approve, reject and resolve actions",
  curate: "see every subject's data, and correct or forget it",
  admin: "see and manage replicas and the KV pool",
};

export function drawShell({ login, silence, useKey, signOut }) {
  const { page } = login;
  const skip = () => document.querySelector("h1").focus();
  return [
    h("header", {},
      page && h("button", { class: "skip", onclick: skip }, "Skip to the content"),
      h("span", { class: "brand" }, "memplane"),
      page && drawNavigation(page),
      page && drawIdentity(page.identity),
      login.key && !login.refusal && h("button", { class: "sign-out", onclick: signOut }, "Sign out")),
    h("div", { class: "alerts", role: "alert" }, silence && drawSilence(silence, page)),
    h("main", { "data-silent": Boolean(silence), "aria-busy": `${isLoading(login)}` }, drawMain(login, useKey)),
  ];
}

const isLoading = ({ page, refusal }) => !refusal && !page?.data && !page?.refusal;

function drawNavigation(page) {
  const item = ([name, { list }]) =>
    h("a", { href: address(name), "aria-current": name === page.section && "page" }, list.title);
  return h("nav", { "aria-label": "Views" }, Object.entries(SECTIONS).map(item));
}

function drawIdentity({ tenant, key_name: keyName, roles }) {
  const right = ([role, meaning]) => {
    const isHeld = roles.includes(role);
    return h("li", { class: isHeld ? null : "dim" }, h("b", {}, role), isHeld ? ": may " : ": may not ", meaning);
  };
  return h("details", { class: "identity" },
    h("summary", {},
      keyName ? [h("b", {}, keyName), " of ", h("b", {}, tenant)] : "This cluster has no keys",
      h("span", { class: "dim" }, ` (${roles.join(", ")})`)),
    h("ul", {}, Object.entries(ROLES).map(right)));
}

function drawSilence({ since, cause }, page) {
  return h("p", { class: "silence" },
    h("b", {}, `No answer from the cluster since ${time(since / 1000)}.`),
    page?.data && " What you see may be out of date, so its buttons are off.",
    " The console keeps trying.",
    cause && h("span", { class: "cause" }, "The last error was: ", cause));
}

function drawMain(login, useKey) {
  if (login.refusal) return drawSignIn(login, useKey);
  if (!login.page) return h("p", { class: "empty" }, "Connecting…");
  const { page } = login;
  const view = viewOf(page);
  // The key keeps what was typed for one record from appearing under the next.
  return h("div", { key: `${page.identity.tenant} ${page.section} ${page.id}`, class: "view" },
    h("h1", { tabindex: -1 }, view.title, page.id && [" ", h("code", {}, page.id)]),
    view.controls?.(page),
    page.notice && drawNotice(page.notice),
    page.refusal && drawRefusal(page),
    page.data && view.draw(page.data, page),
    isLoading(login) && h("p", { class: "empty" }, "Loading…"));
}

function drawNotice({ text, isError }) {
  return h("p", { class: `notice ${isError ? "bad" : "good"}`, role: "status", tabindex: -1 }, text);
}

function drawRefusal(page) {
  const isGone = page.refusal.status === 404;
  if (isGone && page.state.isErased) return null; // The notice says so.
  return h("div", { class: "card refusal" },
    h("p", {}, page.refusal.message),
    isGone && page.query.after && h("a", { href: page.addressWith({ after: null }) }, "Go to the first page"),
    isGone && page.id && h("a", { href: address(page.section) }, "Go to the list"));
}

function drawSignIn({ key, refusal }, useKey) {
  const submit = (event) => {
    event.preventDefault();
    useKey(event.target.elements.key.value.trim());
  };
  const problem = refusal.status === 401 ? key && "This cluster does not know that key." : refusal.message;
  return h("form", { class: "card sign-in", onsubmit: submit },
    h("h1", { tabindex: -1 }, "Sign in"),
    h("p", { class: "dim" }, "Enter a key from the cluster's configuration. It is kept in this tab alone."),
    h("label", {}, "API key",
      h("input", { name: "key", type: "password", autocomplete: "off", required: true, "data-takes-focus": true })),
    problem && h("p", { class: "bad", role: "alert" }, problem),
    h("button", { class: "primary" }, "Sign in"));
}
