// Which view an address names. A view is a module with:
//   title
//   roles               the key needs one of them; without this, any key will do
//   load(api, page)     asks the API for all that it shows; called at every refresh
//   draw(data, page)    describes the page, from what `load` gave
//   controls(page)      optional; drawn even while there is no data

import { h } from "../dom.js";
import * as approvals from "./approvals.js";
import * as capsule from "./capsule.js";
import * as memory from "./memory.js";
import * as overview from "./overview.js";
import * as request from "./request.js";
import * as requests from "./requests.js";
import * as session from "./session.js";
import * as sessions from "./sessions.js";
import * as workflow from "./workflow.js";
import * as workflows from "./workflows.js";

export const SECTIONS = {
  overview: { list: overview },
  requests: { list: requests, record: request },
  approvals: { list: approvals, record: approvals },
  workflows: { list: workflows, record: workflow },
  memory: { list: memory, record: capsule },
  sessions: { list: sessions, record: session },
};

export function viewOf(page) {
  const view = SECTIONS[page.section]?.[page.id ? "record" : "list"];
  if (!view) return message("Not found", "The console has no view at this address.");
  if (view.roles && !page.may(...view.roles)) {
    return message(view.title, `This view needs a key with the role ${view.roles.join(" or ")}.`);
  }
  return view;
}

function message(title, text) {
  return { title, load: async () => ({}), draw: () => h("p", { class: "card refusal" }, text) };
}
