// An address is #/SECTION or #/SECTION/ID, with filters and the page as its query. The server never sees it.

import { queryString } from "./api.js";

export function address(section, id = null, query = {}) {
  return `#/${section}${id ? `/${encodeURIComponent(id)}` : ""}${queryString(query)}`;
}

export function currentAddress() {
  const [, section, id, query] = location.hash.match(/^#?\/?([^/?]*)\/?([^?]*)\??(.*)$/s);
  return { section: section || "overview", id: decode(id), query: Object.fromEntries(new URLSearchParams(query)) };
}

function decode(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text; // A lone "%" was typed. The API will say that there is no such record.
  }
}
