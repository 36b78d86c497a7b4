// The tenant's capsules: all of them, or those that a search finds.

import { excerpt } from "../format.js";
import { badge, card, dim, idLink, note, prose, table } from "../parts/layout.js";
import { choiceFilter, listQuery, pager, textFilter, toolbar } from "../parts/lists.js";

const MAX_MATCHES = 100;
const FILTERS = ["status", "kind", "trust"];

export const title = "Memory";
export const roles = ["use", "curate"];

export async function load(api, page) {
  const { q: query, subject } = page.query;
  if (!query) {
    const seesAll = page.may("curate") && !subject;
    return api.get(["capsules"], { ...listQuery(page, ...FILTERS, "subject"), all_subjects: seesAll || null });
  }
  const matches = await api.search(["capsules", "search"], { query, subject, limit: MAX_MATCHES });
  const passes = (capsule) => FILTERS.every((name) => !page.query[name] || capsule[name] === page.query[name]);
  return { ...matches, data: matches.data.filter(passes) };
}

export function controls(page) {
  return toolbar(page, "Capsule",
    textFilter(page, "q", "Search by meaning"),
    choiceFilter(page, "status", "Status", ["valid", "stale", "expired", "upcoming", "unshared"]),
    choiceFilter(page, "kind", "Kind", ["note", "document", "passage", "summary", "finding", "transcript"]),
    choiceFilter(page, "trust", "Trust", ["trusted", "untrusted"]),
    textFilter(page, "subject", "Subject"));
}

export function draw(capsules, page) {
  const isSearch = Boolean(page.query.q);
  return [
    isSearch && note(
      "A search finds the valid capsules that are shared, or of the subject that you name. The best match is first.",
      capsules.has_more && ` Only the best ${MAX_MATCHES} were taken.`),
    card(null, table(capsules.data, {
      Capsule: (each) => idLink(page.addressOf("memory", each.id, each.subject), each.id),
      Kind: (each) => each.kind,
      Subject: (each) => (each.subject ? excerpt(each.subject, 24) : dim("shared")),
      "#Version": (each) => each.version,
      Status: (each) => [badge(each.status), each.trust === "untrusted" && [" ", badge(each.trust)]],
      Text: (each) => prose(excerpt(each.text)),
    }, { whenEmpty: "No capsule matches." })),
    !isSearch && pager(page, capsules),
  ];
}
