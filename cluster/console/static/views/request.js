// One model request: where its time went, and how much of its prompt was reused.

import { h } from "../dom.js";
import { count, milliseconds, percent, plural, time } from "../format.js";
import { bar, card, facts, idLink, note, swatch, table } from "../parts/layout.js";
import { PHASES, phaseBar, requestOutcome, reusedTokens, wasServed } from "../parts/requests.js";

const SOURCES = {
  engine: "the replica's own cache",
  dram: "this node's memory",
  disk: "this node's disk",
  remote: "another node",
  shared: "the shared tier",
};

export const title = "Request";
export const roles = ["use"];
export const load = (api, page) => api.get(["requests", page.id], { subject: page.query.subject });

export function draw(request, page) {
  return [
    drawSummary(request, page),
    wasServed(request) && h("div", { class: "columns" }, drawPhases(request), drawPrompt(request, page)),
    request.moves.length > 0 && drawMoves(request.moves),
    request.capsules.length > 0 && drawCapsules(request, page),
  ];
}

function drawSummary(request, page) {
  return card(null,
    facts({
      Outcome: requestOutcome(request),
      Began: time(request.created),
      Took: milliseconds(request.total_ms),
      Model: request.model,
      Subject: request.subject,
      Session: request.session && idLink(page.addressOf("sessions", request.session, request.subject), request.session),
      Replica: request.replica,
      "Prefill replica": request.prefill_replica,
      Attempts: request.attempts > 1 && request.attempts,
      Reply: wasServed(request) && plural(request.output_tokens, "token"),
      "Steps with full attention": request.attention && percent(request.attention.full_step_share, 1),
    }),
    request.error && h("p", { class: "bad" }, request.error),
    request.status === "cancelled" && note("The client left before the reply had ended."),
    !wasServed(request) && note("No replica began a reply, so it has no phases."));
}

function drawPhases(request) {
  const total = request.total_ms;
  return card("Where the time went",
    phaseBar(request),
    table(Object.keys(PHASES), {
      Phase: (phase) => swatch(phase, phase),
      "#Time": (phase) => milliseconds(request.ms[phase]),
      "#Share": (phase) => percent(request.ms[phase], total),
      Meaning: (phase) => h("span", { class: "dim prose" }, PHASES[phase]),
    }, { keyOf: (phase) => phase }),
    h("p", {}, "The first token came after ", h("b", {}, milliseconds(total - request.ms.decode)), "."));
}

function drawPrompt(request, page) {
  const total = request.prompt_tokens;
  const reused = reusedTokens(request);
  const sources = Object.entries(request.reused ?? {}).filter(([, size]) => size > 0);
  const parts = [
    ...sources.map(([source, size]) => ({ kind: "reused", label: `reused from ${SOURCES[source]}`, size })),
    { kind: "computed", label: "computed", size: total - reused },
  ];
  const divergedAt = request.miss?.diverged_at_token;
  const x = `${(100 * divergedAt) / total}%`;
  return card(`The prompt's ${plural(total, "token")}`,
    bar(parts, total, divergedAt != null && h("line", { x1: x, x2: x, y2: "100%" })),
    table(parts, {
      Part: (part) => swatch(part.kind, part.label),
      "#Tokens": (part) => count(part.size),
      "#Share": (part) => percent(part.size, total),
    }, { keyOf: (part) => part.label }),
    request.miss && drawMiss(request, page),
    request.attainable_tokens > reused &&
      note(`A cache with no limit would have reused ${plural(request.attainable_tokens, "token")}.`),
    request.exact === false && note("The reused KV was approximate: 8-bit, spliced, or from local attention."));
}

function drawMiss({ miss, miss_reason: reason, diverged_from: earlier, subject }, page) {
  return [
    facts({
      "Reuse stopped": `at token ${count(miss.at_token)}`,
      "Left the cached prompt": miss.diverged_at_token != null && `at token ${count(miss.diverged_at_token)}`,
      "Cached prompt": earlier && idLink(page.addressOf("requests", earlier, subject), earlier),
    }),
    h("p", {}, reason),
  ];
}

function drawMoves(moves) {
  return card("Moves to another replica", table(moves, {
    Time: (move) => time(move.created),
    "Replica that it left": (move) => move.replica,
    Cause: (move) => move.cause,
    "#At the reply's token": (move) => count(move.at_token),
    "#Tokens reused on the next": (move) => move.reused && count(reusedTokens(move)),
  }, { keyOf: (move) => move.created }));
}

function drawCapsules({ capsules, subject }, page) {
  return card("Capsules in the prompt", table(capsules, {
    Capsule: (ref) => idLink(page.addressOf("memory", ref.id, subject), ref.id),
    "#Version": (ref) => ref.version,
  }));
}
