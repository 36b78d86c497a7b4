// Finds the characters that make a text look like another, so that what a person approves is what they saw.

// Controls, formatting (which reorders text), every space but the plain one, and the blank Braille pattern.
const INVISIBLE = String.raw`(?![\n\t ])[\p{C}\p{Z}\p{Default_Ignorable_Code_Point}\u2800]`;
// A Cyrillic or Greek letter beside a Latin one. Whole words in those scripts are left alone.
const FOREIGN = String.raw`[\p{Script=Cyrillic}\p{Script=Greek}]`;
const LOOK_ALIKE = String.raw`(?<=\p{Script=Latin})${FOREIGN}|${FOREIGN}(?=\p{Script=Latin})`;
const HIDDEN = new RegExp(String.raw`(${INVISIBLE}|${LOOK_ALIKE})\1*`, "gu");

/** The text in pieces. A hidden character becomes its code point, with a count if it repeats: "U+200B×3". */
export function splitHidden(text) {
  const pieces = [];
  let end = 0;
  for (const match of text.matchAll(HIDDEN)) {
    const [run, character] = match;
    const code = character.codePointAt(0).toString(16).toUpperCase().padStart(4, "0");
    const count = run.length / character.length;
    pieces.push({ text: text.slice(end, match.index), isHidden: false });
    pieces.push({ text: count > 1 ? `U+${code}×${count}` : `U+${code}`, isHidden: true });
    end = match.index + run.length;
  }
  pieces.push({ text: text.slice(end), isHidden: false });
  return pieces.filter((piece) => piece.text);
}

/** For the places that can hold no element. */
export function spellOut(text) {
  return splitHidden(text).map((piece) => (piece.isHidden ? `[${piece.text}]` : piece.text)).join("");
}
