// Every string reaches the page as a text node. The page's Content-Security-Policy refuses any other way.

const POLL_MS = 2000, KEPT_REQUESTS = 1000, BUCKETS = 30;
const PHASES = ["queue", "load", "prefill", "decode"];
const $ = (id) => document.getElementById(id);
const blank = () => ({ workflow: null, capsule: null, search: null, subject: "", requests: new Map(), shown: {} });
let state = blank();

async function api(path, body) {
  const headers = { "content-type": "application/json" }, key = sessionStorage.getItem("key");
  if (key) headers.authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  const reply = await fetch(`v1/${path}`, body ? { method: "POST", headers, body: JSON.stringify(body) } : { headers });
  const text = await reply.text();
  if (!reply.headers.get("content-type")?.includes("json")) throw new Error(`The server answered ${reply.status}.`);
  // An approver must see the very number that will be sent, and JavaScript would round a long one.
  const exact = (_, value, { source } = {}) => Number.isInteger(value) && source && source !== `${value}` && !Number.isSafeInteger(value) ? JSON.rawJSON(source) : value;
  const value = JSON.parse(text, exact);
  if (!reply.ok) throw new Error(reply.status === 401 ? "Enter an API key that this cluster knows." : value.error.message);
  return value;
}

function el(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return node;
}

function svg(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat());
  return node;
}

// Invisible and reordering characters are spelt out, so that what is approved is what is seen.
const visible = (text) => text.replace(/(?![\n\t])[\p{C}\p{Zl}\p{Zp}\p{DI}]/gu, (char) => `\\u{${char.codePointAt(0).toString(16)}}`);
const pre = (value) => el("pre", {}, visible(typeof value === "string" ? value : JSON.stringify(value, null, 1)));
const dim = (...text) => el("p", { className: "dim" }, text);
const badge = (status) => el("span", { className: status }, status.replaceAll("_", " "));
const clock = (seconds) => new Date(1000 * seconds).toLocaleTimeString([], { hourCycle: "h23" });
const short = (text) => visible(text.length > 120 ? `${text.slice(0, 120)}…` : text);
const sum = (values) => values.reduce((total, value) => total + value, 0);
const reusedOf = (request) => sum(Object.values(request.reused ?? {}));
const size = (bytes) => bytes < 2 ** 30 ? `${Math.round(bytes / 2 ** 20)} MiB` : `${(bytes / 2 ** 30).toFixed(1)} GiB`;
const link = (text, choice) => el("button", { className: "link", onclick: () => { Object.assign(state, choice); refresh(); } }, text);
const capsuleLink = (id, subject) => link(id, { capsule: { id, subject } });

function table(headings, rows, whenEmpty) {
  const line = (tag, cells) => el("tr", {}, cells.map((cell) => el(tag, {}, cell)));
  return rows.length ? el("table", {}, line("th", headings), rows.map((cells) => line("td", cells))) : dim(whenEmpty);
}

function drawCluster({ replicas, shards, pool }) {
  const tiers = shards.flatMap((shard) => shard.tiers.map((tier) => [
    shard.node.slice(0, 8), shard.transport, tier.name, el("meter", { max: tier.capacity, value: tier.bytes }),
    `${size(tier.bytes)} of ${size(tier.capacity)}`,
  ]));
  return [
    !pool.enabled && el("p", { className: "bad" }, "The pool is out of the path."),
    table(["Replica", "Model", "Node", "Running"], replicas.map((each) => [each.id, each.model, each.node.slice(0, 8), each.running]), "No replica answers."),
    table(["Node", "Transport", "Tier", "", "Used"], tiers, "No shard answers."),
  ];
}

async function loadRequests() {
  const known = state.requests, fresh = [];
  for (let after = "", more = true; more && fresh.length < KEPT_REQUESTS;) {
    const page = await api(`requests?limit=100${after}`);
    fresh.push(...page.data);
    more = page.has_more && !known.has(page.data.at(-1).id);
    if (more) after = `&after=${encodeURIComponent(page.data.at(-1).id)}`;
  }
  fresh.forEach((request) => known.set(request.id, request));
  const newest = [...known.values()].sort((a, b) => b.created - a.created);
  newest.splice(KEPT_REQUESTS).forEach((request) => known.delete(request.id));
  return newest;
}

function drawHits(requests) {
  const served = requests.filter((request) => request.prompt_tokens);
  if (!served.length) return dim("No request has been served for this tenant.");
  const [last, first] = [served[0].created, served.at(-1).created], buckets = Array.from({ length: BUCKETS + 1 }, () => []);
  served.forEach((request) => buckets[Math.round(BUCKETS * (request.created - first) / (last - first || 1))].push(request));
  const share = (some, count) => sum(some.map(count)) / sum(some.map((request) => request.prompt_tokens));
  const attainable = (request) => request.attainable_tokens, y = (value) => 160 - 150 * value;
  const series = (count, kind) => {
    const points = buckets.flatMap((some, index) => some.length ? [[40 + 550 * index / BUCKETS, y(share(some, count))]] : []);
    return [svg("polyline", { class: kind, points: points.join(" ") }), ...points.map(([cx, cy]) => svg("circle", { class: kind, cx, cy, r: 2.5 }))];
  };
  const percent = (count) => `${Math.round(100 * share(served, count))}%`;
  return [
    el("p", {}, el("span", { className: "reused" }, `${percent(reusedOf)} of prompt tokens were reused`),
      el("span", { className: "dim" }, `, and ${percent(attainable)} (dashed) could have been, in ${served.length} requests.`)),
    svg("svg", { viewBox: "0 0 600 180", role: "img", "aria-label": "Hit rate over time" },
      [0, 0.5, 1].flatMap((at) => [svg("line", { x1: 40, x2: 590, y1: y(at), y2: y(at) }), svg("text", { x: 0, y: y(at) + 4 }, `${100 * at}%`)]),
      svg("text", { x: 40, y: 176 }, clock(first)), svg("text", { x: 590, y: 176, "text-anchor": "end" }, clock(last)),
      series(attainable, "dim"), series(reusedOf, "reused")),
  ];
}

function drawRequests(requests) {
  const total = (request) => sum(Object.values(request.ms));
  const slowest = requests.slice(0, 100).sort((a, b) => total(b) - total(a)).slice(0, 3);
  const row = (request) => {
    const parts = PHASES.map((phase) => el("span", { className: phase, title: `${phase}: ${request.ms[phase]} ms` }));
    parts.forEach((part, index) => { part.style.flexGrow = request.ms[PHASES[index]]; });
    const sources = Object.entries(request.reused ?? {}).filter(([, count]) => count).map(([tier, count]) => `${count} ${tier}`);
    return [
      clock(request.created), request.id.slice(0, 13), request.model, badge(request.status), `${Math.round(total(request))} ms`,
      el("div", { className: "phases" }, parts), request.prompt_tokens, sources.join(", ") || "none",
      request.miss && `${request.miss.cause.replaceAll("_", " ")}, at ${request.miss.diverged_at_token ?? request.miss.at_token}`,
    ];
  };
  const headings = ["Time", "Request", "Model", "Status", "Took", PHASES.map((phase) => [badge(phase), " "]), "Prompt", "Reused", "Reuse stopped"];
  const shown = requests.filter((request, index) => index < 4 || slowest.includes(request));
  return [table(headings, shown.map(row), "None yet."), shown.length > 4 && dim("The newest four, and the slowest three of the last hundred.")];
}

async function loadWorkflows() {
  const pages = await Promise.all([api("workflows?status=waiting&limit=100"), api("workflows?limit=20")]);
  const heads = pages.flatMap((page) => page.data).map(({ id, created_at, template, status, task, actions }) => (
    { id, created_at, template, task, status: actions.some((each) => each.status === "awaiting_approval") ? "awaiting_approval" : status }
  ));
  return [...new Map(heads.map((each) => [each.id, each])).values()];
}

function drawWorkflows(workflows) {
  const row = (each) => [clock(each.created_at), link(each.template, { workflow: each.id }), badge(each.status), short(each.task)];
  return table(["Time", "Template", "Status", "Task"], workflows.map(row), "None yet.");
}

function drawAction(workflow, action) {
  const reason = el("input", { placeholder: "Reason to reject", ariaLabel: "Reason to reject" });
  const decide = (verb, body) => async () => {
    $("decision").textContent = await api(`workflows/${workflow.id}/actions/${action.id}/${verb}`, body()).then(() => "", (error) => error.message);
    refresh();
  };
  return el("article", {},
    el("p", {}, el("b", {}, visible(action.tool)), " ", badge(action.status), action.decided_by && ` by ${action.decided_by}`),
    pre(action.arguments), action.reason && dim(visible(action.reason)), action.result != null && pre(action.result),
    action.text && pre(action.text),
    action.status === "awaiting_approval" && [
      action.untrusted && dim("Its author may have read untrusted text."),
      el("p", {}, el("button", { onclick: decide("approve", () => ({ digest: action.digest })) }, "Approve"),
        el("button", { onclick: decide("reject", () => ({ reason: reason.value })) }, "Reject"), reason),
    ]);
}

function drawWorkflow(workflow) {
  if (!workflow) return dim("Choose a workflow.");
  const step = (each) => el("article", {},
    el("p", {}, el("b", {}, each.role), el("span", { className: "dim" }, ` reused ${each.cached_tokens} of ${each.prompt_tokens} tokens`)),
    pre(each.output), [each.flag, each.problem].map((remark) => remark && el("p", { className: "bad" }, visible(remark))));
  return [
    el("p", {}, `${workflow.id} `, badge(workflow.status), workflow.submitted_by && `, from ${workflow.submitted_by}`),
    [workflow.task, workflow.error, workflow.result].map((text) => text && pre(text)),
    workflow.actions.length > 0 && [el("h3", {}, "Actions"), workflow.actions.map((action) => drawAction(workflow, action))],
    workflow.steps.length > 0 && [el("h3", {}, "Steps"), workflow.steps.map(step)],
  ];
}

const withSubject = (subject, more = {}) => new URLSearchParams(subject ? { subject, ...more } : more);
const capsuleRows = (capsules) => capsules.map((each) => [capsuleLink(each.id, each.subject), `v${each.version}`, badge(each.status), short(each.text)]);
const drawCapsules = (page) => table(["Capsule", "Version", "Status", "Text"], capsuleRows(page.data), "None.");

async function loadCapsule() {
  if (!state.capsule) return null;
  const { id } = state.capsule, subject = state.capsule.subject ?? state.subject;
  const paths = [`capsules/${encodeURIComponent(id)}/versions?${withSubject(subject)}`, `capsules?${withSubject(subject, { depends_on: id, limit: 100 })}`];
  const [versions, dependents] = await Promise.all(paths.map((path) => api(path)));
  return { id, subject, versions: versions.data.reverse(), dependents };
}

function drawCapsule(found) {
  if (!found) return dim("Choose a capsule.");
  const version = (each) => el("article", {},
    el("p", {}, el("b", {}, `v${each.version} `), badge(each.status), `, ${each.trust}, ${new Date(1000 * each.updated_at).toLocaleString()}`),
    pre(each.text), each.based_on.length > 0 && dim("From ", each.based_on.map((ref) => [capsuleLink(ref.id, found.subject), ` v${ref.version} `])));
  return [
    el("p", {}, found.id), el("h3", {}, "Dependents"), drawCapsules(found.dependents), found.dependents.has_more && dim("And more."),
    el("h3", {}, "History"), found.versions.map(version),
  ];
}

// A panel is drawn again only when its data has changed, so that a selection or a half-typed reason stays.
async function show(id, loading, draw) {
  const own = state, turn = own.shown[`${id} turn`] = {};
  const [data, error] = await Promise.resolve(loading).then((value) => [value], (failure) => [null, failure.message]);
  const signature = JSON.stringify([data, error]);
  if (own !== state || own.shown[`${id} turn`] !== turn || own.shown[id] === signature) return;
  own.shown[id] = signature;
  $(id).replaceChildren(el("div", {}, error ? dim(error) : draw(data)));
}

function refresh() {
  const requests = loadRequests();
  return Promise.all([
    show("cluster", api("cluster"), drawCluster), show("hits", requests, drawHits), show("requests", requests, drawRequests),
    show("workflows", loadWorkflows(), drawWorkflows), show("workflow", state.workflow && api(`workflows/${state.workflow}`), drawWorkflow),
    show("capsules", state.search ?? api(`capsules?${withSubject(state.subject)}`), drawCapsules), show("capsule", loadCapsule(), drawCapsule),
  ]);
}

$("sign-in").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", $("key").value.trim());
  $("key").value = $("decision").textContent = $("query").value = $("subject").value = "";
  state = blank();
  refresh();
};

$("find").onsubmit = (event) => {
  event.preventDefault();
  const query = $("query").value.trim(), subject = state.subject = $("subject").value.trim();
  state.search = query ? api("capsules/search", { query, subject: subject || null, limit: 20 }) : null;
  refresh();
};

for (;;) {
  if (!document.hidden) await refresh();
  await new Promise((resume) => setTimeout(resume, POLL_MS));
}
