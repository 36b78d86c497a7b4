// How a request's record is read, and its row in a list.

import { count, milliseconds, percent, sum, words } from "../format.js";
import { badge, bar, dim, idLink, moment, swatch, table } from "./layout.js";

export const PHASES = {
  queue: "Tokenising, waiting for a replica, and any attempt that failed",
  load: "Loading the prompt's KV from the pool",
  prefill: "Computing the rest of the prompt",
  decode: "Writing the reply",
};

export const reusedTokens = (request) => sum(Object.values(request.reused ?? {}));

/** One that was refused, or never reached a replica, has a duration and no phases. */
export const wasServed = (request) => request.replica != null;

export const phaseLegend = () => Object.keys(PHASES).map((phase) => swatch(phase, phase));

export function phaseBar(request) {
  return bar(Object.keys(PHASES).map((kind) => ({ kind, size: request.ms[kind] })), request.total_ms);
}

export function requestOutcome({ status, http_status: httpStatus }) {
  if (status !== "failed") return badge(status);
  return badge(`${httpStatus < 500 ? "refused" : "failed"} ${httpStatus}`, "bad");
}

function reuse(request) {
  const reused = reusedTokens(request);
  return [count(reused), " ", dim(`(${percent(reused, request.prompt_tokens)})`)];
}

export function requestTable(requests, page, whenEmpty) {
  return table(requests, {
    Request: (each) => idLink(page.addressOf("requests", each.id, each.subject), each.id),
    Time: (each) => moment(each.created),
    Model: (each) => each.model,
    Outcome: requestOutcome,
    "#Took": (each) => milliseconds(each.total_ms),
    Phases: (each) => wasServed(each) && phaseBar(each),
    "#Prompt": (each) => wasServed(each) && count(each.prompt_tokens),
    "#Reused": (each) => wasServed(each) && reuse(each),
    "Reuse stopped": (each) => each.miss && words(each.miss.cause),
  }, { whenEmpty, keyOf: (each) => `${each.id} ${each.created}` }); // A client may send one id twice.
}
