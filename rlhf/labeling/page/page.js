// Users' text enters the page only as text nodes. The page moves on only when the server has answered.

import { writeText } from "./text.js";

const KEYS = { arrowleft: "left", 1: "left", arrowright: "right", 2: "right", t: "tie", s: "skip" };
const SAVED = { left: "Saved: reply 1 was better", right: "Saved: reply 2 was better", tie: "Saved: a tie", skip: "Skipped" };
const NO_ANSWER =
  "No answer from the server, so that may not be saved. Check that rlhf label and any tunnel are running, then repeat it.";
const TIMEOUT_MS = 10_000;
const SETTLE_MS = 400; // nobody reads a pair this fast, so a press this soon belongs to the pair before

const $ = (id) => document.getElementById(id);
const choiceButtons = document.querySelectorAll("[data-choice]");
const tab = crypto.randomUUID();

let state = null; // the latest response; null until a name is given
let serial = 0; // numbers the requests, so that the server can reject one that arrives late
let waiting = false;
let unconfirmed = null; // the pair of a vote that got no response, so it may or may not be saved
let settling = null; // just after the screen changed: the timer, and the route and status that changed it
let shownAt = 0;

async function send(route, body, success) {
  if (waiting) return;
  waiting = true;
  showBusy();
  $("status").textContent = route === "next" ? "" : "Saving…";
  const reply = await post(route, { name: state?.name, tab, serial: ++serial, ...body });
  waiting = false;
  if (reply === null) {
    if (route === "vote") unconfirmed = body.pair;
    showError(NO_ANSWER);
  } else if (!reply.ok) {
    showError(reply.answer.error);
  } else {
    showError("");
    show(reply.answer);
    $("status").textContent = reply.answer.notice ?? success;
    settle(route);
  }
  showBusy();
}

// Returns null if no complete response arrives in time.
async function post(route, body) {
  const request = new AbortController();
  const timer = setTimeout(() => request.abort(), TIMEOUT_MS);
  try {
    const response = await fetch(`api/${route}`, {
      method: "POST",
      headers: { "Content-Type": "application/json" },
      body: JSON.stringify(body),
      signal: request.signal,
    });
    return { ok: response.ok, answer: await response.json() };
  } catch {
    return null;
  } finally {
    clearTimeout(timer);
  }
}

function settle(route) {
  clearTimeout(settling?.timer);
  const timer = setTimeout(() => {
    settling = null;
    showBusy();
  }, SETTLE_MS);
  settling = { timer, route, status: $("status").textContent };
}

function tooSoon() {
  $("status").textContent = [settling.status, "The next press came too soon to count"].filter(Boolean).join(". ");
}

// aria-disabled, since a button that is really disabled loses the keyboard's focus.
function showBusy() {
  for (const button of choiceButtons) button.ariaDisabled = waiting || settling !== null;
  $("undo").ariaDisabled = waiting || settling?.route === "undo";
  $("undo").disabled = !(unconfirmed ?? state?.last);
}

function showError(message) {
  $("problem").textContent = message;
  $("problem").hidden = !message;
  $("status").textContent = "";
}

function show(next) {
  state = next;
  unconfirmed = null;
  $("welcome").hidden = state !== null;
  $("progress").hidden = $("controls").hidden = state === null;
  $("task").hidden = !state?.pair;
  $("finished").hidden = state === null || state.pair !== null;
  if (state === null) {
    $("name").value = localStorage.getItem("name") ?? "";
    $("name").select();
    return;
  }
  sessionStorage.setItem("name", state.name); // a reload keeps the name; a new tab asks for it again
  localStorage.setItem("name", state.name);
  showProgress();
  if (state.pair) showPair(state.pair);
  else showFinished();
}

function showProgress() {
  const { name, voted, skipped, remaining } = state;
  $("who").textContent = name;
  $("bar").max = voted + skipped + remaining || 1;
  $("bar").value = remaining ? voted + skipped : $("bar").max;
  const counts = [`${voted} voted`, skipped && `${skipped} skipped`, `${remaining} left`];
  $("counts").textContent = counts.filter(Boolean).join(" · ");
  for (const button of choiceButtons) button.disabled = !state.pair;
}

function showFinished() {
  const { skipped, covered, file } = state;
  $("revisit").hidden = skipped === covered;
  $("revisit").textContent = `Look again at the ${skipped - covered} skipped`;
  $("covered").hidden = !covered;
  $("covered").textContent = `Other people have voted on ${covered} that you skipped, so ${
    covered === 1 ? "it needs" : "they need"
  } no more votes.`;
  for (const place of document.querySelectorAll(".file")) place.textContent = file;
}

function showPair(pair) {
  $("conversation").replaceChildren(...pair.turns.map(turn));
  for (const side of ["left", "right"]) {
    writeText($(side), pair[side]);
    $(`${side}-cut`).hidden = !pair.cut_off[side];
  }
  // After a long conversation, start at the turn that the replies answer.
  window.scrollTo(0, 0);
  if ($("replies").offsetTop > window.innerHeight * 0.6) $("conversation").lastElementChild?.scrollIntoView();
  shownAt = performance.now();
}

function turn({ role, content }) {
  const [article, heading, text] = ["article", "h2", "div"].map((tag) => document.createElement(tag));
  article.classList.toggle("user", role === "user");
  heading.textContent = role;
  text.className = "text";
  writeText(text, content);
  article.append(heading, text);
  return article;
}

function vote(choice) {
  if (waiting || !state?.pair) return;
  if (settling) return tooSoon();
  send("vote", { pair: state.pair.id, choice, seconds: (performance.now() - shownAt) / 1000 }, SAVED[choice]);
}

function undo() {
  const pair = unconfirmed ?? state?.last;
  if (waiting || !pair) return;
  if (settling?.route === "undo") return tooSoon();
  send("undo", { pair }, "Undone: choose again");
}

// A slow double click outlasts the settling time, so its second half is dropped as well.
function onClick(button, action) {
  button.addEventListener("click", (event) => {
    if (event.detail > 0) button.blur(); // or the space bar, pressed to scroll, would press it again
    if (event.detail <= 1) action();
  });
}

// The key's own letter on a Latin layout, such as Dvorak. On any other, the letter that QWERTY has in its place.
function keyOf({ key, code, shiftKey }) {
  if (/^Digit\d$/.test(code) && !shiftKey) return code.at(-1);
  return /^Key[A-Z]$/.test(code) && /^[^\p{ASCII}\p{Script=Latin}]+$/u.test(key) ? code.at(-1) : key;
}

for (const button of choiceButtons) onClick(button, () => vote(button.dataset.choice));
onClick($("undo"), undo);
onClick($("revisit"), () => send("revisit", {}, ""));
onClick($("who"), () => {
  if (waiting) return;
  sessionStorage.removeItem("name");
  show(null);
});

$("welcome").addEventListener("submit", (event) => {
  event.preventDefault();
  send("next", { name: $("name").value }, "");
});

document.addEventListener("keydown", (event) => {
  if (event.repeat && event.key === "Enter") event.preventDefault(); // each repeat would click the focused button
  if (state === null || event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.shiftKey && event.key.startsWith("Arrow")) return; // this selects text
  const key = keyOf(event).toLowerCase();
  if (key !== "u" && !Object.hasOwn(KEYS, key)) return;
  event.preventDefault();
  if (event.repeat) return;
  if (key === "u") undo();
  else vote(KEYS[key]);
});

const name = sessionStorage.getItem("name");
if (name) await send("next", { name }, "");
if (state === null) show(null);
