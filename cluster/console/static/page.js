// One visit to one address with one key. A new address or key gets a new Page, so nothing of the last can show in it.

import { address } from "./address.js";
import { NoAnswer, Refusal } from "./api.js";

const UNKNOWN_OUTCOME = "No answer came, so it may or may not have been done. Check once the cluster answers.";

export class Page {
  /** What the view's `load` last gave. */
  data = null;
  /** Why there is no data: the record is gone, say. */
  refusal = null;
  /** The result of the last write: { text, isError }. */
  notice = null;
  /** The view's own, such as which form is open. */
  state = {};
  isWriting = false;
  #app;

  /** `app` has `api()`, `refresh()`, `draw()` and `isSilent()`. */
  constructor({ section, id, query }, identity, app) {
    this.section = section;
    this.id = id;
    this.query = query;
    this.identity = identity;
    this.#app = app;
  }

  /** Whether the key has any of these roles. */
  may(...roles) {
    return roles.some((role) => this.identity.roles.includes(role));
  }

  get isLocked() {
    return this.isWriting || this.#app.isSilent();
  }

  /** Of this view, with part of its query changed. */
  addressWith(changes) {
    return address(this.section, this.id, { ...this.query, ...changes });
  }

  /** Of a record. A key that cannot curate reaches a subject's record only by naming the subject. */
  addressOf(section, id, subject) {
    return address(section, id, { subject: this.may("curate") ? null : (subject ?? this.query.subject) });
  }

  setState(changes) {
    Object.assign(this.state, changes);
    this.#app.draw();
  }

  /** Runs `work(api)`, which may return a text that says what was done. Buttons stay off until the view is current. */
  async write(work) {
    if (this.isLocked) return;
    this.isWriting = true;
    this.notice = null;
    this.#app.draw();
    try {
      const text = await work(this.#app.api());
      this.notice = text ? { text, isError: false } : null;
    } catch (error) {
      if (!(error instanceof Refusal || error instanceof NoAnswer)) throw error;
      this.notice = { text: error.message || UNKNOWN_OUTCOME, isError: true };
    } finally {
      await this.#app.refresh();
      this.isWriting = false;
      this.#app.draw();
    }
  }
}
