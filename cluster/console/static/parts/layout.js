// The pieces that every view is built from.

import { h } from "../dom.js";
import { time, words } from "../format.js";

const TONES = {
  good: ["succeeded", "executed", "valid", "trusted", "active"],
  warn: ["waiting", "awaiting_approval", "in_doubt", "partial", "stale", "untrusted", "unshared"],
  bad: ["failed", "denied", "timed_out", "erased"],
  busy: ["queued", "running", "pending", "upcoming"],
};

export const toneOf = (status) => Object.keys(TONES).find((tone) => TONES[tone].includes(status)) ?? "plain";
export const badge = (status, tone = toneOf(status)) => h("span", { class: `badge ${tone}` }, words(status));
export const dim = (...children) => h("span", { class: "dim" }, children);
export const note = (...children) => h("p", { class: "dim" }, children);
export const empty = (text) => h("p", { class: "empty" }, text);
export const idLink = (href, id) => h("a", { href, class: "id" }, id);
export const prose = (...children) => h("span", { class: "prose" }, children);
export const moment = (unixSeconds) => h("span", { class: "nowrap" }, time(unixSeconds));
export const textBlock = (text) => h("pre", { class: "text" }, text);

export function card(title, ...children) {
  return h("section", { class: "card", key: title }, title && h("h2", {}, title), children);
}

/** From { label: value }. What has no value is left out. */
export function facts(values) {
  const present = Object.entries(values).filter(([, value]) => value != null && value !== false && value !== "");
  const fact = ([label, value]) => h("div", { key: label }, h("dt", {}, label), h("dd", {}, value));
  return h("dl", { class: "facts" }, present.map(fact));
}

/** A JSON value. A string is shown as it is, between quotes, so that "5" differs from 5 and a final space shows. */
export function jsonValue(value) {
  if (typeof value === "string") return h("pre", { class: "value string" }, value);
  return h("pre", { class: "value" }, JSON.stringify(value, null, 2));
}

/** Arguments or parameters, by name. */
export function namedValues(values) {
  const pair = ([name, value]) => h("div", { key: name }, h("dt", {}, name), h("dd", {}, jsonValue(value)));
  const entries = Object.entries(values);
  return entries.length ? h("dl", { class: "values" }, entries.map(pair)) : note("None.");
}

/**
 * `columns` is { heading: cell(record) }. A heading that begins with "#" is of figures, which align to the right.
 * On a narrow screen each row becomes a block, and each cell shows its `data-label`.
 */
export function table(records, columns, { whenEmpty = "None.", keyOf = (record) => record.id } = {}) {
  if (!records.length) return empty(whenEmpty);
  const parsed = Object.entries(columns).map(([heading, cell]) => ({
    label: heading.replace(/^#/, ""),
    kind: heading.startsWith("#") ? "figure" : null,
    cell,
  }));
  const row = (record) =>
    h("tr", { key: keyOf(record) },
      parsed.map(({ label, kind, cell }) => h("td", { class: kind, "data-label": label }, h("div", {}, cell(record)))));
  return h("table", {},
    h("thead", {}, h("tr", {}, parsed.map(({ label, kind }) => h("th", { class: kind, scope: "col" }, label)))),
    h("tbody", {}, records.map(row)));
}

/** A button that changes something. It is off while the page may be out of date. */
export function button(page, label, onPress, kind = null) {
  // The second click of a double click could land on whatever the first one brought under the pointer.
  const onclick = (event) => event.detail > 1 || onPress(event);
  return h("button", { type: "button", key: label, class: kind, disabled: page.isLocked, onclick }, label);
}

/** A bar in parts: [{ kind, size }]. It only repeats figures that stand beside it. */
export function bar(parts, total, ...overlays) {
  const share = (size) => `${(100 * size) / (total || 1)}%`;
  let start = 0;
  const rectangles = parts.map(({ kind, size }) => {
    const x = share(start);
    start += size;
    return h("rect", { class: kind, x, width: share(size), height: "100%" });
  });
  return h("svg", { class: "bar", "aria-hidden": "true" }, rectangles, overlays);
}

export const swatch = (kind, label) => h("span", { class: "legend" }, h("i", { class: `swatch ${kind}` }), label);
