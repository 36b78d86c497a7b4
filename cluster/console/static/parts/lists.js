// What every list has: filters, a way to open a record by its id, and pages. All three live in the address.

import { address } from "../address.js";
import { h } from "../dom.js";
import { words } from "../format.js";

export const PAGE_SIZE = 25;

/** The parts of the address's query that are named, for the API. */
export function listQuery(page, ...names) {
  const given = [...names, "after"].map((name) => [name, page.query[name]]);
  return { ...Object.fromEntries(given), limit: PAGE_SIZE };
}

export function textFilter(page, name, label) {
  return h("label", { key: name }, label, h("input", { name, value: page.query[name] ?? "", autocomplete: "off" }));
}

/** `choices` is a list of the API's values, or { value: label }. */
export function choiceFilter(page, name, label, choices) {
  const pairs = Array.isArray(choices)
    ? [["", "any"], ...choices.map((choice) => [choice, words(choice)])]
    : Object.entries(choices);
  const onchange = (event) => event.target.form.requestSubmit();
  return h("label", { key: name }, label,
    h("select", { name, value: page.query[name] ?? "", onchange },
      pairs.map(([value, text]) => h("option", { value }, text))));
}

export function toolbar(page, noun, ...filters) {
  const filter = (event) => {
    event.preventDefault();
    const values = [...new FormData(event.target)].map(([name, value]) => [name, value.trim()]);
    location.hash = address(page.section, null, Object.fromEntries(values));
  };
  const open = (event) => {
    event.preventDefault();
    location.hash = page.addressOf(page.section, event.target.elements.record.value.trim());
  };
  return h("div", { class: "toolbar" },
    h("form", { class: "filters", "aria-label": "Filters", onsubmit: filter }, filters, h("button", {}, "Filter")),
    h("form", { class: "find", role: "search", onsubmit: open },
      h("label", {}, `${noun} id`, h("input", { name: "record", required: true, autocomplete: "off" })),
      h("button", {}, "Open")));
}

export function pager(page, { data, has_more: hasMore }) {
  if (!hasMore && !page.query.after) return null;
  const next = hasMore && data.length > 0 && page.addressWith({ after: data.at(-1).id });
  return h("nav", { class: "pager", "aria-label": "Pages" },
    page.query.after && h("a", { key: "first", href: page.addressWith({ after: null }) }, "First page"),
    next ? h("a", { key: "next", href: next }, "Next page") : h("span", { class: "dim" }, "This is the last page."));
}
