// Draws what was derived from a capsule, from left to right. The table beside it says the same in words.

import { h } from "../dom.js";
import { excerpt, words } from "../format.js";
import { toneOf } from "./layout.js";

const WIDTH = 224;
const HEIGHT = 46;
const COLUMN_GAP = 48;
const ROW_GAP = 14;
const MARGIN = 8;
const MAX_LABEL_CHARACTERS = 28;

/** `nodes` is [{ id, kind, status, subject, sources, href }], and the first is the root. */
export function drawGraph(nodes) {
  const places = layOut(nodes);
  const all = [...places.values()];
  const width = Math.max(...all.map((place) => place.x)) + WIDTH + MARGIN;
  const height = Math.max(...all.map((place) => place.y)) + HEIGHT + MARGIN;
  const edges = nodes.flatMap((node) =>
    node.sources.filter((id) => places.has(id)).map((id) => drawEdge(places.get(id), places.get(node.id))));
  const label = "A drawing of what was derived from this capsule. The table below says the same.";
  return h("div", { class: "graph", tabindex: 0, role: "img", "aria-label": label },
    h("svg", { width, height }, edges, nodes.map((node, index) => drawNode(node, places.get(node.id), index === 0))));
}

/** A node stands one column right of its furthest source, and its descendants take the rows from its own down. */
function layOut(nodes) {
  const byId = new Map(nodes.map((node) => [node.id, node]));
  const columns = new Map([[nodes[0].id, 0]]);
  const columnOf = (id) => {
    if (!columns.has(id)) {
      columns.set(id, 0); // Ends the recursion, should there ever be a cycle.
      columns.set(id, 1 + Math.max(0, ...sourcesOf(id).map(columnOf)));
    }
    return columns.get(id);
  };
  const sourcesOf = (id) => byId.get(id).sources.filter((source) => byId.has(source));
  const parentOf = (id) => sourcesOf(id).find((source) => columnOf(source) === columnOf(id) - 1) ?? nodes[0].id;
  const children = Map.groupBy(nodes.slice(1), (node) => parentOf(node.id));

  const places = new Map();
  let row = 0;
  const place = ({ id }) => {
    places.set(id, { x: MARGIN + columnOf(id) * (WIDTH + COLUMN_GAP), y: MARGIN + row * (HEIGHT + ROW_GAP) });
    if (children.has(id)) children.get(id).forEach(place);
    else row += 1;
  };
  place(nodes[0]);
  return places;
}

function drawEdge(from, to) {
  const start = { x: from.x + WIDTH, y: from.y + HEIGHT / 2 };
  const end = { x: to.x, y: to.y + HEIGHT / 2 };
  const curve = (a, b) => `C ${(a.x + b.x) / 2} ${a.y} ${(a.x + b.x) / 2} ${b.y} ${b.x} ${b.y}`;
  let way = curve(start, end);
  if (end.x - start.x > COLUMN_GAP) {
    // It passes columns, so it runs between two rows, where no node can hide it.
    const y = to.y - ROW_GAP / 2;
    const turn = { x: end.x - COLUMN_GAP, y };
    way = `${curve(start, { x: start.x + COLUMN_GAP, y })} H ${turn.x} ${curve(turn, end)}`;
  }
  return h("path", { d: `M ${start.x} ${start.y} ${way} m -6 -4 l 6 4 l -6 4` });
}

function drawNode(node, { x, y }, isRoot) {
  const state = [node.kind, node.status && words(node.status), node.subject].filter(Boolean).join(" · ");
  return h("a", { key: node.id, href: node.href, tabindex: -1 },
    h("g", { class: `${toneOf(node.status)}${isRoot ? " root" : ""}`, transform: `translate(${x} ${y})` },
      h("title", {}, node.preview ?? node.id),
      h("rect", { width: WIDTH, height: HEIGHT, rx: 7 }),
      h("text", { x: 10, y: 19 }, excerpt(node.id, MAX_LABEL_CHARACTERS)),
      h("text", { x: 10, y: 36, class: "state" }, excerpt(state, MAX_LABEL_CHARACTERS))));
}
