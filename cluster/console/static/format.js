// Numbers, times and names as the console writes them.

const pad = (number) => `${number}`.padStart(2, "0");

export const sum = (values) => values.reduce((total, value) => total + value, 0);
export const count = (number) => number.toLocaleString("en-US");
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const percent = (part, whole) => `${whole ? Math.round((100 * part) / whole) : 0}%`;
export const words = (name) => name.replaceAll("_", " ");

export function bytes(size) {
  return size < 2 ** 30 ? `${Math.round(size / 2 ** 20)} MiB` : `${(size / 2 ** 30).toFixed(1)} GiB`;
}

export function milliseconds(ms) {
  if (ms >= 10_000) return `${(ms / 1000).toFixed(1)} s`;
  return `${ms < 100 ? ms.toFixed(1) : count(Math.round(ms))} ms`;
}

export function duration(seconds) {
  if (seconds < 120) return `${Math.floor(seconds)} s`;
  if (seconds < 2 * 3600) return `${Math.floor(seconds / 60)} min`;
  return seconds < 2 * 86400 ? `${Math.floor(seconds / 3600)} h` : `${Math.floor(seconds / 86400)} days`;
}

/** In the browser's zone. The date is left out if it is today's. */
export function time(unixSeconds) {
  const moment = new Date(1000 * unixSeconds);
  const clock = [moment.getHours(), moment.getMinutes(), moment.getSeconds()].map(pad).join(":");
  if (moment.toDateString() === new Date().toDateString()) return clock;
  return `${moment.getFullYear()}-${pad(moment.getMonth() + 1)}-${pad(moment.getDate())} ${clock}`;
}

/** The start of a text, on one line. */
export function excerpt(text, maxCharacters = 140) {
  const characters = [...text.slice(0, 2 * maxCharacters + 2).replace(/[\n\t ]+/g, " ")];
  const isWhole = characters.length <= maxCharacters && text.length <= 2 * maxCharacters + 2;
  return isWhole ? characters.join("") : `${characters.slice(0, maxCharacters).join("")}…`;
}
