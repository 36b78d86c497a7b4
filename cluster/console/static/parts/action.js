// A tool call, with the buttons that decide it. It takes an item of /v1/actions.

import { h } from "../dom.js";
import { duration, time } from "../format.js";
import { badge, button, dim, idLink, jsonValue, namedValues, note, textBlock } from "./layout.js";

const MAX_REASON_CHARACTERS = 2000;

export function drawAction(action, page) {
  const isAwaiting = action.status === "awaiting_approval";
  const source = (ref) => [idLink(page.addressOf("memory", ref.id, action.subject), ref.id), ` v${ref.version} `];
  return [
    h("div", { class: "row" },
      h("span", { class: "tool" }, action.tool),
      badge(action.status),
      action.approved_by && dim(`approved by ${action.approved_by}`),
      action.status === "denied" && action.decided_by && dim(`by ${action.decided_by}`),
      isAwaiting && drawDeadline(action.expires_at)),
    h("h3", {}, "Arguments"),
    namedValues(action.arguments),
    action.reason && h("p", {}, action.reason),
    action.based_on.length > 0 && note("It rests on ", action.based_on.map(source)),
    action.result != null && [h("h3", {}, "Result"), jsonValue(action.result)],
    action.text && textBlock(action.text),
    isAwaiting && action.untrusted && h("p", { class: "warn" }, "Whoever wrote it may have read untrusted text."),
    (isAwaiting || action.resolvable) && drawDecision(action, page),
  ];
}

function drawDeadline(expiresAt) {
  const secondsLeft = expiresAt - Date.now() / 1000;
  return h("span", { class: "last" },
    dim("Deadline "), time(expiresAt), secondsLeft > 0 ? `, in ${duration(secondsLeft)}` : ", which has passed");
}

function drawDecision(action, page) {
  if (!page.may("approve")) return note("Deciding this needs a key with the role approve.");
  if (!action.may_decide) return note("This key submitted the workflow or the call, so another key must decide it.");
  const decide = (verb, body, done) =>
    page.write(async (api) => {
      await api.post(["workflows", action.workflow_id, "actions", action.id, verb], body);
      return done;
    });
  return action.resolvable ? drawResolution(action, page, decide) : drawApproval(action, page, decide);
}

// It is no <form>, so that Enter in the reason decides nothing.
function drawApproval({ tool, digest }, page, decide) {
  const reject = (event) => {
    const reason = event.target.closest(".decision").querySelector("input").value;
    decide("reject", { reason }, `Rejected ${tool}.`);
  };
  return h("div", { class: "decision", key: "approval", role: "group", "aria-label": `Decide ${tool}` },
    button(page, "Approve", () => decide("approve", { digest }, `Approved ${tool}.`), "primary"),
    h("label", {}, "Reason to reject (the agents are told)",
      h("input", { name: "reason", maxlength: MAX_REASON_CHARACTERS, autocomplete: "off" })),
    button(page, "Reject", reject, "danger"));
}

function drawResolution({ tool }, page, decide) {
  const resolve = (outcome) => () => decide("resolve", { outcome }, `Recorded ${tool} as ${outcome}.`);
  return [
    note("Your answer is only recorded. The call is not sent again."),
    h("div", { class: "decision", key: "resolution", role: "group", "aria-label": `Resolve ${tool}` },
      button(page, "It took effect", resolve("executed")),
      button(page, "It had no effect", resolve("failed"))),
  ];
}
