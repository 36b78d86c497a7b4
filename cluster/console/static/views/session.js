// One session: its messages as the model now sees them, and the directives that changed them.

import { address } from "../address.js";
import { h } from "../dom.js";
import { count, time } from "../format.js";
import { badge, card, dim, empty, facts, idLink, jsonValue, table, textBlock } from "../parts/layout.js";

const MESSAGES_PER_PAGE = 50;
const DIRECTIVES_PER_PAGE = 50;

export const title = "Session";
export const roles = ["use"];

export async function load(api, page) {
  const { subject, directive: after } = page.query;
  const [session, directives] = await Promise.all([
    api.get(["sessions", page.id], { subject }),
    api.get(["sessions", page.id, "directives"], { subject, after, limit: DIRECTIVES_PER_PAGE }),
  ]);
  return { session, directives };
}

export function draw({ session, directives }, page) {
  const parent = session.forked_from;
  const ownRequests = { session: session.id, subject: session.subject };
  const policies = Object.keys(session.policies).filter((name) => session.policies[name]);
  return [
    card(null, facts({
      Model: session.model,
      Subject: session.subject,
      Messages: count(session.num_messages),
      Began: time(session.created_at),
      "Last changed": time(session.updated_at),
      "Forked from": parent && idLink(page.addressOf("sessions", parent, session.subject), parent),
      Policies: policies.join(", "),
      Requests: h("a", { href: address("requests", null, ownRequests) }, "Show its requests"),
    })),
    drawMessages(session.messages, page),
    (directives.data.length > 0 || page.query.directive) && drawDirectives(directives, page),
  ];
}

function drawMessages(messages, page) {
  const first = Math.max(Number.parseInt(page.query.from, 10) || 0, 0);
  const end = Math.min(first + MESSAGES_PER_PAGE, messages.length);
  const link = (label, from) => h("a", { key: label, href: page.addressWith({ from: Math.max(from, 0) }) }, label);
  return card("Messages, as the model now sees them",
    first < end ? messages.slice(first, end).map(drawMessage) : empty("None."),
    (first > 0 || end < messages.length) && h("nav", { class: "pager", "aria-label": "Pages of messages" },
      first > 0 && link("Earlier", first - MESSAGES_PER_PAGE),
      end < messages.length && [link("Later", end), link("Latest", messages.length - MESSAGES_PER_PAGE)]));
}

function drawMessage({ index, role, status, content, tool_calls: calls }) {
  const parts = Array.isArray(content) ? content.map((part) => part.text ?? part.refusal ?? part) : [content];
  const drawPart = (part) => (typeof part === "string" ? textBlock(part) : jsonValue(part));
  return h("article", { class: "entry", key: index },
    h("p", { class: "row" }, dim(index), h("b", {}, role), status !== "active" && badge(status)),
    parts.filter(Boolean).map(drawPart),
    calls?.map((call) => jsonValue(call.function)));
}

function drawDirectives({ data, has_more: hasMore }, page) {
  const link = (label, directive) => h("a", { key: label, href: page.addressWith({ directive }) }, label);
  return card("Directives",
    table(data, {
      Time: (each) => time(each.created_at),
      Directive: (each) => [each.op, each.mode && ` (${each.mode})`, each.is_undone && [" ", badge("undone")]],
      Messages: (each) => each.messages && `${each.messages[0]} to ${each.messages[1] - 1}`,
      From: (each) => each.source,
      "#Tokens kept": (each) => count(each.kept),
      "#Dropped": (each) => count(each.dropped),
      "#Recomputed": (each) => count(each.recomputed),
      "#Moved": (each) => count(each.moved),
    }, { keyOf: (each) => each.number }),
    h("nav", { class: "pager", "aria-label": "Pages of directives" },
      page.query.directive && link("First page", null),
      hasMore && link("Next page", data.at(-1).number)));
}
