// One workflow: how it ended, the calls that it made or wants to make, and its agents' steps.

import { h } from "../dom.js";
import { count, time } from "../format.js";
import { drawAction } from "../parts/action.js";
import { badge, card, dim, facts, idLink, namedValues, note, table, textBlock, toneOf } from "../parts/layout.js";

export const title = "Workflow";
export const roles = ["use", "approve"];
export const load = (api, page) => api.get(["workflows", page.id], { subject: page.query.subject });

export function draw(workflow, page) {
  const entry = (action) =>
    h("article", { class: "entry", key: action.id }, drawAction(withWorkflow(action, workflow, page), page));
  return [
    drawSummary(workflow),
    workflow.actions.length > 0 && card("Actions", workflow.actions.map(entry)),
    workflow.steps.length > 0 && card("Steps", workflow.steps.map(drawStep)),
    drawMemory(workflow, page),
  ];
}

/** With the fields that /v1/actions adds. The cluster checks `may_decide` again; here it only hides buttons. */
function withWorkflow(action, workflow, page) {
  const { keyless, key_name: keyName } = page.identity;
  const isOwn = !keyless && [workflow.submitted_by, action.proposed_by].includes(keyName);
  const mayDecide = page.may("approve") && !isOwn;
  return { ...action, workflow_id: workflow.id, subject: workflow.subject, may_decide: mayDecide };
}

function drawSummary(workflow) {
  const { outcome, outcome_reason: reason } = workflow;
  return card(null,
    facts({
      Outcome: badge(outcome),
      Template: workflow.template,
      Subject: workflow.subject,
      Submitted: time(workflow.created_at),
      "By the key": workflow.submitted_by,
      "Last changed": time(workflow.updated_at),
      "Time runs out": workflow.expires_at && time(workflow.expires_at),
    }),
    reason && h("p", { class: toneOf(outcome) }, reason),
    workflow.error && workflow.error !== reason && h("p", { class: "bad" }, workflow.error),
    workflow.erased && note("Its task, arguments and results have been erased."),
    workflow.task && [h("h3", {}, "Task"), textBlock(workflow.task)],
    Object.keys(workflow.parameters).length > 0 && [h("h3", {}, "Parameters"), namedValues(workflow.parameters)],
    workflow.result && [h("h3", {}, "Report"), textBlock(workflow.result)]);
}

function drawStep(step) {
  const reuse = `reused ${count(step.cached_tokens)} of ${count(step.prompt_tokens)} prompt tokens`;
  return h("article", { class: "entry" },
    h("p", { class: "row" }, h("b", {}, step.role), dim(reuse)),
    h("pre", { class: "value" }, step.output),
    [step.flag, step.problem].map((remark) => remark && h("p", { class: "bad" }, remark)));
}

function drawMemory({ capsules, remembered, subject }, page) {
  const rows = [
    ...capsules.map(({ id, version }) => ({ id, use: `Its agents read version ${version}` })),
    ...remembered.map((id) => ({ id, use: "It wrote this" })),
  ];
  return rows.length > 0 && card("Memory", table(rows, {
    Capsule: ({ id }) => idLink(page.addressOf("memory", id, subject), id),
    Use: ({ use }) => use,
  }));
}
