// Views describe a page with `h`, and `patch` changes the document only where it differs from the description.
// So an element outlives a refresh, with its focus, its selection and whatever was typed into it.
// A string only ever becomes a text node. The Content-Security-Policy refuses every way to parse one as HTML.

import { spellOut, splitHidden } from "./hidden.js";

const SVG = "http://www.w3.org/2000/svg";
const TEXT_ONLY_TAGS = new Set(["option", "text", "title"]);
const descriptions = new WeakMap();

/**
 * Describes an element. Children may be nested in arrays, and null, undefined, false and "" are left out.
 * An attribute named `on...` is a handler. `key` ties the element to a record, wherever that moves among its siblings.
 */
export function h(tag, attributes = {}, ...children) {
  const present = children.flat(Infinity).filter((child) => child != null && child !== false && child !== "");
  const described = present.flatMap((child) => (typeof child === "object" ? child : describeText(tag, `${child}`)));
  return { tag, attributes, children: described };
}

function describeText(parentTag, text) {
  if (TEXT_ONLY_TAGS.has(parentTag)) return [{ text: spellOut(text) }];
  return splitHidden(text).map((piece) => {
    if (!piece.isHidden) return { text: piece.text };
    return h("mark", { class: "hidden-character", title: "An invisible or look-alike character" }, piece.text);
  });
}

/** Makes the children of `parent` match. A node that stays is moved only if the order has changed. */
export function patch(parent, children) {
  const oldNodes = [...parent.childNodes];
  const oldNames = namesOf(oldNodes.map((node) => descriptions.get(node) ?? { tag: "foreign" }));
  const kept = new Map(oldNames.map((name, index) => [name, oldNodes[index]]));
  const names = namesOf(children);
  const wanted = new Set(names);
  for (const [name, node] of kept) {
    if (!wanted.has(name)) node.remove();
  }
  let next = parent.firstChild;
  children.forEach((child, index) => {
    const node = kept.get(names[index]) ?? create(parent, child);
    update(node, child);
    if (node === next) next = node.nextSibling;
    else parent.insertBefore(node, next);
  });
}

/** A node is known by its tag and its key or class, and by how many such siblings come before it. */
function namesOf(siblings) {
  const counts = new Map();
  return siblings.map(({ tag, attributes }) => {
    const kind = `${tag} ${attributes?.key ?? attributes?.class}`;
    counts.set(kind, (counts.get(kind) ?? 0) + 1);
    return `${counts.get(kind)} ${kind}`;
  });
}

function create(parent, { tag }) {
  if (!tag) return document.createTextNode("");
  const isSvg = tag === "svg" || parent.namespaceURI === SVG;
  return isSvg ? document.createElementNS(SVG, tag) : document.createElement(tag);
}

function update(node, description) {
  const before = descriptions.get(node)?.attributes ?? {};
  descriptions.set(node, description);
  if (!description.tag) {
    if (node.data !== description.text) node.data = description.text;
    return;
  }
  patch(node, description.children); // First, since a <select> can take only a value that it has.
  for (const name of Object.keys({ ...before, ...description.attributes })) {
    const value = description.attributes[name];
    if (value !== before[name] && name !== "key") setAttribute(node, name, value);
  }
}

function setAttribute(node, name, value) {
  if (name.startsWith("on")) node[name] = value ?? null;
  else if (name === "value") node.value = value ?? "";
  else if (value == null || value === false) node.removeAttribute(name);
  else node.setAttribute(name, value === true ? "" : value);
}
