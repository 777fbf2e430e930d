// Users' text enters the page only through textContent. The page moves on only when the server has answered.

const KEYS = { arrowleft: "left", 1: "left", arrowright: "right", 2: "right", t: "tie", s: "skip" };
const SAVED = { left: "Saved: reply 1 was better", right: "Saved: reply 2 was better", tie: "Saved: a tie", skip: "Skipped" };

const $ = (id) => document.getElementById(id);
const choiceButtons = document.querySelectorAll("[data-choice]");

let state = null; // the server's last answer; null until a name is given
let shownAt = 0;
let waiting = false;

async function send(route, body, success) {
  if (waiting) return;
  waiting = true;
  try {
    const response = await fetch(`api/${route}`, {
      method: "POST",
      headers: { "Content-Type": "application/json" },
      body: JSON.stringify({ name: state?.name, ...body }),
    });
    const answer = await response.json();
    if (!response.ok) return complain(answer.error);
    complain("");
    show(answer);
    $("status").textContent = answer.notice ?? success;
  } catch {
    complain("No answer from the server, so that may not be saved. Start rlhf label again, then repeat it.");
  } finally {
    waiting = false;
  }
}

function complain(message) {
  $("problem").textContent = message;
  $("problem").hidden = !message;
  $("status").textContent = "";
}

function show(next) {
  state = next;
  $("welcome").hidden = state !== null;
  $("standing").hidden = $("controls").hidden = state === null;
  $("task").hidden = !state?.pair;
  $("finished").hidden = state === null || state.pair !== null;
  if (state === null) {
    $("name").value = localStorage.getItem("name") ?? "";
    $("name").select();
    return;
  }
  sessionStorage.setItem("name", state.name); // a reload goes on; a new tab asks, as it may be another person
  localStorage.setItem("name", state.name);
  showStanding();
  if (state.pair) showPair(state.pair);
}

function showStanding() {
  const { name, voted, skipped, remaining } = state;
  $("who").textContent = name;
  $("bar").max = voted + skipped + remaining || 1;
  $("bar").value = remaining ? voted + skipped : $("bar").max;
  const counts = [`${voted} voted`, skipped && `${skipped} skipped`, `${remaining} left`];
  $("counts").textContent = counts.filter(Boolean).join(" · ");
  $("revisit").hidden = !skipped;
  $("revisit").textContent = `Look again at the ${skipped} skipped`;
  $("undo").disabled = state.last === null;
  for (const button of choiceButtons) button.disabled = !state.pair;
}

function showPair(pair) {
  $("conversation").replaceChildren(...pair.turns.map(turn));
  for (const side of ["left", "right"]) $(side).textContent = pair[side].trim() ? pair[side] : "";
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
  text.dir = "auto";
  text.textContent = content;
  article.append(heading, text);
  return article;
}

function vote(choice) {
  const seconds = (performance.now() - shownAt) / 1000;
  if (state?.pair) send("vote", { pair: state.pair.id, choice, seconds }, SAVED[choice]);
}

function undo() {
  if (state?.last) send("undo", { pair: state.last }, "Undone: choose again");
}

// The second half of a double click, like a held key, would judge a pair that nobody has read.
function onClick(button, action) {
  button.addEventListener("click", (event) => {
    if (event.detail > 0) button.blur(); // or the space bar, pressed to scroll, would press it again
    if (event.detail <= 1) action();
  });
}

for (const button of choiceButtons) onClick(button, () => vote(button.dataset.choice));
onClick($("undo"), undo);
onClick($("revisit"), () => send("revisit", {}, ""));
onClick($("who"), () => {
  sessionStorage.removeItem("name");
  show(null);
});

$("welcome").addEventListener("submit", (event) => {
  event.preventDefault();
  send("next", { name: $("name").value }, "");
});

document.addEventListener("keydown", (event) => {
  if (state === null || event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.shiftKey && event.key.startsWith("Arrow")) return; // this selects text
  const key = event.key.toLowerCase();
  if (key !== "u" && !Object.hasOwn(KEYS, key)) return;
  event.preventDefault();
  if (event.repeat) return;
  if (key === "u") undo();
  else vote(KEYS[key]);
});

const name = sessionStorage.getItem("name");
if (name) await send("next", { name }, "");
if (state === null) show(null);
