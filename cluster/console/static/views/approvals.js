// The actions that need a person: those that await approval, and those whose outcome is in doubt.
// With an id in the address, it shows that one action, whatever has become of it.

import { h } from "../dom.js";
import { plural, time } from "../format.js";
import { drawAction } from "../parts/action.js";
import { card, empty, facts, idLink, namedValues, note, textBlock } from "../parts/layout.js";
import { choiceFilter, listQuery, pager, textFilter, toolbar } from "../parts/lists.js";

const SETTLE_MS = 700;

export const title = "Approvals";
export const roles = ["use", "approve"];

export async function load(api, page) {
  if (page.id) return { data: [await api.get(["actions", page.id], { subject: page.query.subject })] };
  const actions = await api.get(["actions"], listQuery(page, "status", "template", "subject"));
  // When the list shifts, a click that was aimed at one action would land on another. So clicks wait a moment.
  const hasMoved = page.data?.data.some((before, index) => before.id !== actions.data[index]?.id);
  return { ...actions, settlesAt: hasMoved ? Date.now() + SETTLE_MS : page.data?.settlesAt };
}

export function controls(page) {
  return !page.id && toolbar(page, "Action",
    choiceFilter(page, "status", "Status", ["awaiting_approval", "in_doubt"]),
    textFilter(page, "template", "Template"),
    textFilter(page, "subject", "Subject"));
}

export function draw(actions, page) {
  if (!actions.data.length) return [card(null, empty("No action here needs a person.")), pager(page, actions)];
  return [
    !page.id && note(`${plural(actions.total, "action")} in all, newest first.`),
    h("div", { class: "stack", "data-has-moved": Date.now() < actions.settlesAt },
      actions.data.map((action) => drawCard(action, page))),
    pager(page, actions),
  ];
}

function drawCard(action, page) {
  const link = (section, id) => idLink(page.addressOf(section, id, action.subject), id);
  return h("article", { class: "card", key: action.id, "aria-label": action.tool },
    h("div", { class: "sides" },
      h("div", { class: "side" }, drawAction(action, page)),
      h("div", { class: "side context" },
        facts({
          Subject: action.subject ?? "none",
          Template: action.template,
          Submitted: [time(action.submitted_at), action.submitted_by && ` by ${action.submitted_by}`],
          Workflow: link("workflows", action.workflow_id),
          Action: link("approvals", action.id),
        }),
        action.task && [h("h3", {}, "Task"), textBlock(action.task)],
        Object.keys(action.parameters).length > 0 && [h("h3", {}, "Parameters"), namedValues(action.parameters)])));
}
