// Lays out a prompt or a reply. Every character stays as it was written: only fonts and directions are chosen.

const FENCE = /^\s*(`{3,}(?!.*`)|~{3,})(.*)/;
const TABLE_ROW = /^\s*[|+│┌├└].*[|+│┐┤┘]\s*$/;
const TABLE_RULE = /^(?=.*\|)(?=.*--)[\s|:-]+$/;
const INDENTED = /^(\t| {2})\s*\S/;
const LIST_ITEM = /^\s*([-*+•]|\d+[.)])\s/;
const INLINE_CODE = /(`[^`\n]+`)/;
const RIGHT_TO_LEFT = /[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc\u{10800}-\u{10fff}\u{1e800}-\u{1efff}]/u;

export function writeText(element, text) {
  const lines = linesOf(text.trim() ? text : "");
  element.dir = majority(words(lines.filter((line) => line.kind !== "code").map((line) => line.text).join("")), "ltr");
  const blocks = [];
  for (const line of lines) {
    const dir = line.kind === "code" ? "ltr" : line.kind === "table" ? element.dir : directionOf(line.text, element.dir);
    const last = blocks.at(-1);
    if (last?.kind === line.kind && last.dir === dir) last.text += line.text;
    else blocks.push({ ...line, dir });
  }
  element.replaceChildren();
  for (const item of blocks) element.append(block(item));
}

// Each line, with its newline, as prose, code or table. A fence that is never closed runs to the end.
function linesOf(text) {
  const lines = (text.match(/[^\n]*\n|[^\n]+/g) ?? []).map((text) => ({ text, kind: "prose" }));
  const paragraphs = [[]];
  let fence = null;
  for (const line of lines) {
    const [, mark, rest] = FENCE.exec(line.text) ?? [];
    if (fence || mark) line.kind = "code";
    if (!fence) fence = mark;
    else if (mark?.startsWith(fence) && !rest.trim()) fence = null;
    if (line.kind === "prose" && line.text.trim()) paragraphs.at(-1).push(line);
    else paragraphs.push([]);
  }
  for (const paragraph of paragraphs) {
    const has = (pattern) => paragraph.some((line) => pattern.test(line.text));
    const [ruled, indented] = [has(TABLE_RULE), has(INDENTED) && !has(LIST_ITEM) && !has(RIGHT_TO_LEFT)];
    for (const line of paragraph) {
      if (TABLE_ROW.test(line.text) || (ruled && line.text.includes("|"))) line.kind = "table";
      else if (indented) line.kind = "code";
    }
  }
  return lines;
}

function words(text) {
  const all = text.split(INLINE_CODE).filter((_, i) => i % 2 === 0).join(" ").match(/\p{L}[\p{L}\p{M}]*/gu) ?? [];
  const rtl = all.filter((word) => RIGHT_TO_LEFT.test(word)).length;
  return { rtl, ltr: all.length - rtl };
}

// A browser's dir="auto" goes by the first letter alone, and Arabic or Hebrew lines often open with a Latin name.
function majority({ rtl, ltr }, otherwise) {
  return rtl + ltr === 0 ? otherwise : rtl >= ltr ? "rtl" : "ltr";
}

function directionOf(line, whole) {
  const counts = words(line);
  return whole === "rtl" && counts.rtl > 0 ? "rtl" : majority(counts, whole);
}

function block({ kind, dir, text }) {
  const element = document.createElement(kind === "prose" ? "div" : "pre");
  element.dir = dir;
  for (const [i, part] of (kind === "prose" ? text.split(INLINE_CODE) : [text]).entries()) {
    element.append(i % 2 ? Object.assign(document.createElement("code"), { dir: "ltr", textContent: part }) : part);
  }
  return element;
}
