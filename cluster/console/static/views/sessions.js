// The conversations that the server keeps.

import { count } from "../format.js";
import { card, idLink, moment, prose, table } from "../parts/layout.js";
import { listQuery, pager, textFilter, toolbar } from "../parts/lists.js";

export const title = "Sessions";
export const roles = ["use"];
export const load = (api, page) => api.get(["sessions"], listQuery(page, "model", "subject"));

export function controls(page) {
  return toolbar(page, "Session", textFilter(page, "model", "Model"), textFilter(page, "subject", "Subject"));
}

export function draw(sessions, page) {
  return [
    card(null, table(sessions.data, {
      Session: (each) => idLink(page.addressOf("sessions", each.id, each.subject), each.id),
      Model: (each) => each.model,
      Subject: (each) => each.subject && prose(each.subject),
      Began: (each) => moment(each.created_at),
      "Last changed": (each) => moment(each.updated_at),
      "#Messages": (each) => count(each.num_messages),
    }, { whenEmpty: "No session matches." })),
    pager(page, sessions),
  ];
}
