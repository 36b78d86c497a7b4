// The tenant's recent model requests.

import { h } from "../dom.js";
import { card } from "../parts/layout.js";
import { choiceFilter, listQuery, pager, textFilter, toolbar } from "../parts/lists.js";
import { phaseLegend, requestTable } from "../parts/requests.js";

const MISS_CAUSES = [
  "end_of_prompt", "not_cached", "diverged", "evicted", "no_checkpoint", "slower_to_load",
  "cache_off", "not_pooled", "pool_off", "pool_unavailable", "load_failed",
];

export const title = "Requests";
export const roles = ["use"];

export function load(api, page) {
  return api.get(["requests"], listQuery(page, "order", "status", "miss", "model", "subject", "session"));
}

export function controls(page) {
  return toolbar(page, "Request",
    choiceFilter(page, "order", "Order", { "": "newest first", slowest: "slowest first" }),
    choiceFilter(page, "status", "Status", ["succeeded", "failed", "cancelled"]),
    choiceFilter(page, "miss", "Reuse stopped", MISS_CAUSES),
    textFilter(page, "model", "Model"),
    textFilter(page, "subject", "Subject"),
    page.query.session && textFilter(page, "session", "Session"));
}

export function draw(requests, page) {
  return [
    card(null,
      requestTable(requests.data, page, "No request matches."),
      h("p", { class: "row caption" },
        phaseLegend(),
        h("span", { class: "last" }, "Only recent requests are kept, and none from before a restart."))),
    pager(page, requests),
  ];
}
