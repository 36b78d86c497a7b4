// The tenant's workflows.

import { h } from "../dom.js";
import { excerpt } from "../format.js";
import { badge, card, idLink, moment, prose, table } from "../parts/layout.js";
import { choiceFilter, listQuery, pager, textFilter, toolbar } from "../parts/lists.js";

const STATUSES = ["queued", "running", "waiting", "succeeded", "failed", "cancelled"];
const ACTION_STATUSES = ["awaiting_approval", "in_doubt", "denied", "failed", "executed", "pending"];

export const title = "Workflows";
export const roles = ["use", "approve"];

export function load(api, page) {
  return api.get(["workflows"], listQuery(page, "status", "action_status", "template", "subject"));
}

export function controls(page) {
  return toolbar(page, "Workflow",
    choiceFilter(page, "status", "Status", STATUSES),
    choiceFilter(page, "action_status", "Has an action that is", ACTION_STATUSES),
    textFilter(page, "template", "Template"),
    textFilter(page, "subject", "Subject"));
}

export function draw(workflows, page) {
  const task = ({ task: text, outcome_reason: reason }) =>
    (text || reason) && prose(excerpt(text), reason && h("div", { class: "caption" }, excerpt(reason)));
  return [
    card(null, table(workflows.data, {
      Workflow: (each) => idLink(page.addressOf("workflows", each.id, each.subject), each.id),
      Submitted: (each) => moment(each.created_at),
      Template: (each) => each.template,
      Subject: (each) => each.subject && excerpt(each.subject, 24),
      Outcome: (each) => badge(each.outcome),
      Task: task,
    }, { whenEmpty: "No workflow matches." })),
    pager(page, workflows),
  ];
}
