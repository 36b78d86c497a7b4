// Holds the key, opens the view that the address names, and keeps it current.

import { currentAddress } from "./address.js";
import { Api, NoAnswer, Refusal } from "./api.js";
import { patch } from "./dom.js";
import { Page } from "./page.js";
import { drawShell } from "./shell.js";
import { viewOf } from "./views/index.js";

const REFRESH_MS = 2000;
const SILENCE_MS = 5000;
const KEY_ITEM = "memplane-key";

/** All that belongs to one key. With a `refusal`, the cluster has turned that key away. */
const newLogin = (key) => ({ key, page: null, refusal: null, answeredAt: null });

let login = newLogin(sessionStorage.getItem(KEY_ITEM));
let reads = new AbortController();
let timer;
/** When the oldest question that has no answer was put. */
let askedAt = null;
/** Why the last refresh failed, if the cluster was away or broken. */
let outage = null;

const api = () => new Api(login.key, reads.signal);
const isSilent = () => outage !== null || (askedAt !== null && Date.now() - askedAt > SILENCE_MS);
const rightsOf = (identity) => JSON.stringify([identity.tenant, identity.key_name, identity.roles]);

function openPage(identity) {
  login.page = new Page(currentAddress(), identity, { api, refresh, draw, isSilent });
}

/** Ends the refresh before it, so that a late answer for an older key, view or state is never shown. */
async function refresh() {
  clearTimeout(timer);
  reads.abort();
  reads = new AbortController();
  const { signal } = reads;
  askedAt ??= Date.now();
  try {
    await load(api(), signal);
    noteAnswer();
  } catch (error) {
    if (signal.aborted) return;
    noteFailure(error);
  }
  if (!login.refusal) timer = setTimeout(refreshIfVisible, REFRESH_MS);
  draw();
}

function refreshIfVisible() {
  if (!document.hidden && !login.refusal) refresh();
}

async function load(reader, signal) {
  // Asked each time: a cluster that has restarted may give the key other roles, or another tenant.
  const identity = await reader.get(["whoami"]);
  signal.throwIfAborted();
  if (!login.page || rightsOf(identity) !== rightsOf(login.page.identity)) {
    openPage(identity);
    draw();
  }
  const { page } = login;
  page.identity = identity;
  const data = await viewOf(page).load(reader, page);
  signal.throwIfAborted();
  page.data = data;
  page.refusal = null;
}

function noteAnswer() {
  login.answeredAt = Date.now();
  askedAt = null;
  outage = null;
}

function noteFailure(error) {
  if (!(error instanceof Refusal) || error.status >= 500 || error.status === 429) {
    if (!(error instanceof Refusal || error instanceof NoAnswer)) reportError(error);
    outage = { cause: error.message };
    return;
  }
  noteAnswer();
  if (error.status === 401 || !login.page) {
    sessionStorage.removeItem(KEY_ITEM);
    login = { ...newLogin(login.key), refusal: error };
  } else {
    login.page.data = null; // It may have been erased.
    login.page.refusal = error;
  }
}

function useKey(key) {
  if (key) sessionStorage.setItem(KEY_ITEM, key);
  else sessionStorage.removeItem(KEY_ITEM);
  login = newLogin(key);
  refresh();
  draw();
}

function signOut() {
  history.pushState(null, "", "#/"); // The address may hold a subject's name, or a search.
  useKey(null);
}

let drawnNotice = null;

function draw() {
  const { activeElement } = document;
  const silence = isSilent() && { since: login.answeredAt ?? askedAt, cause: outage?.cause };
  patch(document.getElementById("app"), drawShell({ login, silence, useKey, signOut }));
  document.title = login.page ? `${viewOf(login.page).title} · memplane` : "memplane";

  const notice = login.page?.notice;
  if (notice && notice !== drawnNotice) document.querySelector(".notice")?.focus({ preventScroll: true });
  else if (!activeElement.isConnected) document.querySelector("h1")?.focus({ preventScroll: true });
  drawnNotice = notice;
  const wanted = document.querySelector("[data-takes-focus]:not([data-took-focus])");
  wanted?.toggleAttribute("data-took-focus");
  wanted?.focus();
}

addEventListener("hashchange", () => {
  const before = login.page;
  if (!before) return;
  openPage(before.identity);
  refresh();
  draw();
  if (before.section !== login.page.section || before.id !== login.page.id) {
    scrollTo(0, 0);
    document.querySelector("h1")?.focus({ preventScroll: true });
  }
});
document.addEventListener("visibilitychange", refreshIfVisible);
setInterval(draw, 1000); // Deadlines count down, and a silence is noticed.
refresh();
draw();
