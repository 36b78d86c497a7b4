// The cluster at a glance. Each part appears only if the key has the role for it.

import { address } from "../address.js";
import { h } from "../dom.js";
import { bytes, count, milliseconds, percent, plural, sum, time } from "../format.js";
import { bar, card, empty, note, swatch, table } from "../parts/layout.js";
import { phaseLegend, requestTable, reusedTokens, wasServed } from "../parts/requests.js";

const NUM_RECENT = 100;
const NUM_SLOWEST = 5;
const MIN_CHART_COLUMNS = 30;
const NODE_ID_CHARACTERS = 8;

export const title = "Overview";

export async function load(api, page) {
  const countActions = (status) => page.may("use", "approve") && api.get(["actions"], { status, limit: 1 });
  const [cluster, recent, slowest, awaiting, inDoubt] = await Promise.all([
    page.may("admin") && api.get(["cluster"]),
    page.may("use") && api.get(["requests"], { limit: NUM_RECENT }),
    page.may("use") && api.get(["requests"], { limit: NUM_SLOWEST, order: "slowest" }),
    countActions("awaiting_approval"),
    countActions("in_doubt"),
  ]);
  return { cluster, recent, slowest, awaiting, inDoubt };
}

export function draw({ cluster, recent, slowest, awaiting, inDoubt }, page) {
  return [
    cluster && !cluster.pool.enabled && h("p", { class: "card bad" }, "An operator has turned the KV pool off."),
    h("div", { class: "tiles" },
      recent && requestTiles(recent.data),
      awaiting && actionTile(awaiting, "awaiting_approval", "Awaiting approval"),
      inDoubt && actionTile(inDoubt, "in_doubt", "In doubt")),
    recent && drawReuse(recent.data.filter(wasServed).toReversed()),
    cluster && h("div", { class: "columns" }, drawReplicas(cluster.replicas), drawTiers(cluster.shards)),
    slowest && card("Slowest requests",
      requestTable(slowest.data, page, "None yet."),
      h("p", { class: "row caption" }, phaseLegend())),
    note(
      `memplane ${page.identity.version}, running since ${time(page.identity.started_at)}.`,
      !recent && " Requests need the role use.",
      !cluster && " Replicas and tiers need the role admin."),
  ];
}

function tile(href, label, figure, detail, tone = null) {
  return h("a", { class: "tile", key: label, href },
    h("span", {}, label), h("b", { class: tone }, figure), h("span", {}, detail));
}

function actionTile({ total }, status, label) {
  const detail = total === 1 ? "action" : "actions";
  return tile(address("approvals", null, { status }), label, count(total), detail, total ? "warn" : null);
}

function requestTiles(requests) {
  const served = requests.filter(wasServed);
  const total = sum(served.map((each) => each.prompt_tokens));
  const share = (tokensOf) => percent(sum(served.map(tokensOf)), total);
  const waits = served.map((each) => each.total_ms - each.ms.decode).sort((a, b) => a - b);
  const numFailed = requests.filter((each) => each.status === "failed").length;
  const list = (query) => address("requests", null, query);
  return [
    tile(list({}), "Prompt tokens reused", total ? share(reusedTokens) : "–",
      total ? `${share((each) => each.attainable_tokens)} with unlimited room` : "no request served yet"),
    tile(list({ order: "slowest" }), "Time to first token",
      waits.length ? milliseconds(waits[Math.floor(waits.length / 2)]) : "–",
      `median of ${plural(waits.length, "request")}`),
    tile(list({ status: "failed" }), "Refused or failed", count(numFailed),
      `of the last ${plural(requests.length, "request")}`, numFailed ? "bad" : null),
  ];
}

/** A column for each request, as tall as its prompt. */
function drawReuse(requests) {
  if (!requests.length) return card("Reuse", empty("No request has been served for this tenant yet."));
  const tallest = Math.max(...requests.map((each) => each.prompt_tokens), 1);
  const step = 100 / Math.max(requests.length, MIN_CHART_COLUMNS);
  const column = (request, index) => {
    const rectangle = (kind, tokens) => {
      const height = (100 * tokens) / tallest;
      return h("rect", { class: kind, x: index * step, y: 100 - height, width: 0.8 * step, height });
    };
    const reused = reusedTokens(request);
    return h("g", {},
      h("title", {}, `${time(request.created)}: reused ${count(reused)} of ${count(request.prompt_tokens)} tokens`),
      rectangle("computed", request.prompt_tokens),
      request.attainable_tokens > reused && rectangle("missed", request.attainable_tokens),
      rectangle("reused", reused));
  };
  const label = "A chart of each prompt's reused and computed tokens. The Requests view has the figures.";
  return card("Reuse",
    h("svg", { class: "chart", viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": label },
      requests.map(column)),
    h("p", { class: "row caption" },
      swatch("reused", "reused"), swatch("missed", "computed again"), swatch("computed", "new"),
      h("span", { class: "last" },
        `One column for each prompt, from ${time(requests[0].created)} to ${time(requests.at(-1).created)}. `,
        `The tallest has ${plural(tallest, "token")}.`)));
}

const nodeName = (id) => h("code", { title: id }, id.slice(0, NODE_ID_CHARACTERS));

function drawReplicas(replicas) {
  return card("Replicas", table(replicas, {
    Replica: (each) => h("code", {}, each.id),
    Model: (each) => [each.model, each.role === "prefill" && " (prefill)"],
    Node: (each) => nodeName(each.node),
    "#Running requests": (each) => each.running,
  }, { whenEmpty: "No replica answers." }));
}

function drawTiers(shards) {
  const tiers = shards.flatMap(({ node, transport, tiers: own }) => own.map((tier) => ({ ...tier, node, transport })));
  return card("KV pool", table(tiers, {
    Node: (each) => nodeName(each.node),
    Transport: (each) => each.transport,
    Tier: (each) => each.name,
    Full: (each) => bar([{ kind: "used", size: each.bytes }], each.capacity),
    "#Used": (each) => `${bytes(each.bytes)} of ${bytes(each.capacity)}`,
  }, { whenEmpty: "No node's pool answers.", keyOf: (each) => `${each.node} ${each.name}` }));
}
