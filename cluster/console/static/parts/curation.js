// A curator's two ways to change a capsule: correct it, or forget it. `page.state` says which form is open.

import { h } from "../dom.js";
import { count, plural } from "../format.js";
import { button, note } from "./layout.js";

const MAX_NAMED = 20;

export function drawCuration(capsule, page) {
  if (page.state.draft) return drawCorrection(capsule, page);
  if (page.state.plan) return drawConfirmation(capsule, page);
  const isDocument = capsule.kind === "document"; // Its text is only its name.
  const correct = () => page.setState({ draft: { text: capsule.text, version: capsule.version } });
  const forget = () =>
    page.write(async (api) => page.setState({ plan: await erase(api, capsule, { dry_run: true }) }));
  return h("div", { class: "row" },
    !isDocument && button(page, "Correct", correct),
    button(page, "Forget", forget, "danger"),
    isDocument && note("To correct a document, correct one of its passages, or add the file again."));
}

function drawCorrection(capsule, page) {
  const { draft } = page.state;
  const isOvertaken = draft.version !== capsule.version;
  const save = (event) => {
    event.preventDefault();
    const body = { text: event.target.elements.text.value, if_version: draft.version, subject: capsule.subject };
    page.write(async (api) => {
      const receipt = await api.post(["capsules", capsule.id, "correct"], body);
      page.setState({ draft: null });
      return describeReceipt(receipt);
    });
  };
  const rebase = () => page.setState({ draft: { ...draft, version: capsule.version } });
  return h("form", { class: "stack", onsubmit: save },
    h("label", {}, "The corrected text",
      h("textarea", { name: "text", rows: 5, required: true, value: draft.text, "data-takes-focus": true })),
    isOvertaken && h("p", { class: "row warn", role: "alert" },
      `Someone wrote version ${capsule.version}, shown above, while you were typing.`,
      button(page, "I have read it", rebase)),
    h("div", { class: "row" },
      h("button", { class: "primary", disabled: page.isLocked || isOvertaken }, "Save the correction"),
      h("button", { type: "button", onclick: () => page.setState({ draft: null }) }, "Cancel"),
      note("What was derived from it goes stale. The old text stays in its history.")));
}

function describeReceipt({ version, stale, claimed_actions: sent, pending_nodes: nodes }) {
  return [
    `Saved as version ${version}.`,
    stale.length > 0 && `Now stale: ${named(stale)}.`,
    sent.length > 0 && `Already sent on the old version: ${named(sent)}.`,
    nodes.length > 0 && `${plural(nodes.length, "node")} may still hold its KV, and will not serve it.`,
  ].filter(Boolean).join(" ");
}

function drawConfirmation(capsule, page) {
  const { plan } = page.state;
  const confirm = () =>
    page.write(async (api) => {
      const current = await erase(api, capsule, { dry_run: true });
      if (extentOf(current) !== extentOf(plan)) {
        page.setState({ plan: current });
        return "Nothing was erased, since what would go with it has changed. Read the list again.";
      }
      const erasure = await erase(api, capsule);
      page.setState({ plan: null, isErased: true });
      return describeErasure(erasure);
    });
  const others = plan.erased.filter((id) => id !== capsule.id);
  return h("div", { class: "confirm", role: "group", "aria-label": "Confirm the erasure" },
    h("p", { tabindex: -1, "data-takes-focus": true },
      h("b", {}, "Forget this capsule, with all its versions? It cannot be undone.")),
    h("p", {}, others.length > 0 ? `Erased with it: ${named(others)}.` : "Nothing else is erased with it."),
    plan.redacted.length > 0 && h("p", {}, `These lose what a model built on it: ${named(plan.redacted)}.`),
    h("div", { class: "row" },
      h("button", { onclick: () => page.setState({ plan: null }) }, "Keep it"),
      button(page, `Erase ${plural(plan.erased.length, "record")}`, confirm, "danger")));
}

function describeErasure({ id, status, erased }) {
  const rest = status === "pending" ? ` Some traces are still being removed: see /v1/erasures/${id}.` : "";
  return `Erased ${plural(erased.length, "record")}.${rest}`;
}

const erase = (api, capsule, options = {}) => api.post(["erasures"], { ids: [capsule.id], ...options });
const extentOf = (plan) => JSON.stringify([plan.erased.toSorted(), plan.redacted.toSorted()]);

function named(ids) {
  const more = ids.length > MAX_NAMED ? ` and ${count(ids.length - MAX_NAMED)} more` : "";
  return ids.slice(0, MAX_NAMED).join(", ") + more;
}
