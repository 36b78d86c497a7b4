// One capsule: its text, all that was derived from it, and its earlier versions.

import { h } from "../dom.js";
import { count, excerpt, time } from "../format.js";
import { drawCuration } from "../parts/curation.js";
import { drawGraph } from "../parts/graph.js";
import { badge, card, dim, empty, facts, idLink, note, prose, table, textBlock } from "../parts/layout.js";

const FIRST_DERIVED = 200;
const MAX_DERIVED = 2000;
const MAX_DRAWN = 24;

export const title = "Capsule";
export const roles = ["use", "curate"];

export async function load(api, page) {
  const subject = page.may("curate") ? null : page.query.subject; // A curator sees every subject's dependents.
  const [versions, graph] = await Promise.all([
    api.get(["capsules", page.id, "versions"], { subject }),
    api.get(["capsules", page.id, "graph"], { subject, limit: page.query.more ? MAX_DERIVED : FIRST_DERIVED }),
  ]);
  const [capsule, ...earlier] = versions.data.toReversed();
  return { capsule, earlier, graph };
}

export function draw({ capsule, earlier, graph }, page) {
  return [
    drawCurrent(capsule, page),
    drawDerived(graph, page),
    earlier.length > 0 && card("Earlier versions", earlier.map(drawEarlier)),
  ];
}

function drawCurrent(capsule, page) {
  const source = (ref) => [idLink(page.addressOf("memory", ref.id, capsule.subject), ref.id), ` v${ref.version} `];
  const provenance = Object.entries(capsule.provenance).map(([name, value]) => `${name}: ${value}`);
  return card(null,
    facts({
      Status: badge(capsule.status),
      Kind: capsule.kind,
      Version: capsule.version,
      Subject: capsule.subject ?? dim("shared"),
      Trust: capsule.trust,
      "Last changed": time(capsule.updated_at),
      "Valid from": capsule.valid_from && time(capsule.valid_from),
      "Valid until": capsule.valid_until && time(capsule.valid_until),
      Provenance: provenance.join(", "),
    }),
    textBlock(capsule.text),
    capsule.based_on.length > 0 && note("It was derived from ", capsule.based_on.map(source)),
    page.may("curate") ? drawCuration(capsule, page) : note("To correct or forget it here, use a curator's key."));
}

/** Capsules, sessions and actions in one shape. The first is the capsule itself. */
function nodesOf(graph, page) {
  const href = (section, { id, subject }) => page.addressOf(section, id, subject);
  return [
    ...graph.capsules.map((each) => ({ ...each, href: href("memory", each) })),
    ...graph.sessions.map((each) => ({ ...each, kind: "session", href: href("sessions", each) })),
    ...graph.actions.map((each) => ({ ...each, kind: "action", preview: each.tool, href: href("approvals", each) })),
  ];
}

function drawDerived(graph, page) {
  const nodes = nodesOf(graph, page);
  const derived = nodes.slice(1);
  return card("Derived from it",
    derived.length > 0 ? [
      drawGraph(nodes.slice(0, MAX_DRAWN + 1)),
      derived.length > MAX_DRAWN && note(`The drawing has ${MAX_DRAWN} of the ${count(derived.length)} below.`),
      table(derived, {
        Record: (node) => idLink(node.href, node.id),
        Kind: (node) => node.kind,
        Subject: (node) => node.subject && excerpt(node.subject, 24),
        Status: (node) => node.status && badge(node.status),
        From: (node) => h("code", {}, node.sources.join(", ")),
        Text: (node) => node.preview && prose(excerpt(node.preview, 100)),
      }),
    ] : empty("Nothing."),
    graph.has_more && h("p", { class: "warn" }, "More was derived from it than is listed. ",
      !page.query.more && h("a", { href: page.addressWith({ more: 1 }) }, `List up to ${count(MAX_DERIVED)}`)),
    !page.may("curate") && note("This key sees only what is shared, or of the subject that it named."));
}

function drawEarlier(version) {
  return h("article", { class: "entry", key: version.version },
    h("p", { class: "row" }, h("b", {}, `Version ${version.version}`), dim(time(version.updated_at))),
    textBlock(version.text));
}
