// Calls the cluster's HTTP API with one key.

const READ_TIMEOUT_MS = 15_000;
const WRITE_TIMEOUT_MS = 60_000;

/** The cluster answered with an error of its own. */
export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** Nothing answered in time, or something that is not the cluster did, such as a proxy. */
export class NoAnswer extends Error {}

export class Api {
  #key;
  #signal;

  /** `signal` ends its reads. A write is never abandoned early, since it may be half done. */
  constructor(key, signal) {
    this.#key = key;
    this.#signal = signal;
  }

  /** `path` is a list of segments under /v1. Empty values of `query` are left out. */
  get(path, query = {}) {
    return this.#call("GET", path, query, undefined, this.#readSignal());
  }

  /** A POST that changes nothing. */
  search(path, body) {
    return this.#call("POST", path, {}, body, this.#readSignal());
  }

  post(path, body) {
    return this.#call("POST", path, {}, body, AbortSignal.timeout(WRITE_TIMEOUT_MS));
  }

  #readSignal() {
    return AbortSignal.any([this.#signal, AbortSignal.timeout(READ_TIMEOUT_MS)]);
  }

  async #call(method, path, query, body, signal) {
    const url = `../v1/${path.map(encodeURIComponent).join("/")}${queryString(query)}`;
    const headers = {};
    if (body) headers["content-type"] = "application/json";
    // A header holds bytes, and `fetch` throws on any character that is not one.
    if (this.#key) headers.authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(this.#key))}`;
    let reply;
    let value;
    try {
      reply = await fetch(url, { method, headers, signal, body: body && JSON.stringify(body), cache: "no-store" });
      value = JSON.parse(await reply.text(), keepLongIntegers);
    } catch {
      throw new NoAnswer();
    }
    if (reply.ok) return value;
    if (typeof value?.error?.message !== "string") throw new NoAnswer();
    throw new Refusal(reply.status, value.error.message);
  }
}

export function queryString(query) {
  const given = Object.entries(query).filter(([, value]) => value != null && value !== "");
  return given.length ? `?${new URLSearchParams(given)}` : "";
}

/** An approver must see the very number that will be sent, and JavaScript would round a long one. */
function keepLongIntegers(name, value, context) {
  if (!Number.isInteger(value) || Number.isSafeInteger(value)) return value;
  return context?.source ? JSON.rawJSON(context.source) : `about ${value}: this browser cannot show it exactly`;
}
