// One sperm after another. The next is shown at once, while the last verdict is still being saved.

import { Cards, Outbox, get, post } from "./server.js";

const CARDS_AHEAD = 8;
const LOOK_FOR_OTHERS_MS = 15000;
const WORDS = { normal: "Normal", abnormal: "Abnormal", not_sperm: "Not a sperm" };

const element = (id) => document.getElementById(id);
const start = JSON.parse(element("start").textContent);
const { kind, reader } = start;
const isBlind = kind === "blind";
const sperm = start.sperm.map(([slide, version, place]) => ({
  address: { slide, version, place, kind },
  said: start.said[place],
}));
const slide = { slide: sperm[0].address.slide, version: sperm[0].address.version };
const given = [];
const outbox = new Outbox(show);
const cards = new Cards(show);
let progress = start.progress;
let at = 0;
let shownCard;
let nChanges = 0;
let isFinishing = false;
let finishFailure = null;

/** Lists the sperm with no verdict that come after the present one, and then those before it. */
function unjudged() {
  return [...sperm.slice(at + 1), ...sperm.slice(0, at)].filter((each) => !each.said);
}

function goTo(index) {
  at = Math.max(0, Math.min(index, sperm.length - 1));
  const beside = [sperm[at + 1], sperm[at - 1], given.at(-1)?.sperm];
  cards.want([sperm[at], ...unjudged().slice(0, CARDS_AHEAD), ...beside].filter(Boolean));
  show();
}

function change(path, of, body) {
  nChanges += 1;
  finishFailure = null;
  const number = (of.lastChange = nChanges);
  outbox.add(path, { ...of.address, reader, ...body }, (answer) => {
    if (of.lastChange === number) of.said = answer.said;
    progress = answer.progress;
  });
}

function judge(verdict, defects) {
  const present = sperm[at];
  const id = crypto.randomUUID();
  given.push({ sperm: present, id, before: present.said });
  present.said = { verdict, defects: "", reader };
  change("judge", present, { id, verdict, defects });
  goTo(sperm.indexOf(unjudged()[0] ?? present));
}

function undo() {
  const last = given.pop();
  last.sperm.said = last.before;
  change("withdraw", last.sperm, { id: last.id });
  goTo(sperm.indexOf(last.sperm));
}

async function finish(event) {
  const then = event.currentTarget.dataset.then;
  isFinishing = true;
  show();
  try {
    await post("finish", { ...slide, reader });
    location.assign(then);
  } catch (error) {
    finishFailure = error.message;
    isFinishing = false;
    show();
  }
}

async function lookForOthers() {
  const nBefore = nChanges;
  if (outbox.waiting.length || document.hidden) return;
  const state = await get("state", slide).then((response) => response.json(), () => null);
  if (!state || nChanges !== nBefore) return;
  for (const each of sperm) each.said = state.said[each.address.place];
  progress = state.progress;
  show();
}

function showCard() {
  const card = cards.of(sperm[at]);
  element("card").setAttribute("aria-busy", !card);
  if (card && card !== shownCard) {
    // The server has escaped every name in it.
    element("card").innerHTML = card.html ?? '<p class="warning serious"></p>';
    if (card.error) element("card").firstChild.textContent = card.error;
    shownCard = card;
  }
  // Nobody may judge a sperm that she has not seen, or go on while verdicts are being lost.
  element("calls").disabled = !card?.html || !!outbox.failure || isFinishing;
}

function showVerdict({ said }) {
  const defects = said?.defects ? ` (${said.defects})` : "";
  element("said").className = `verdict ${said?.verdict ?? ""}`;
  element("said").textContent = said ? `${WORDS[said.verdict]}${defects}, says ${said.reader}.` : "";
}

function showEnd() {
  const isSaved = !outbox.waiting.length;
  const nLeft = sperm.filter((each) => !each.said).length;
  if (isBlind) {
    element("done").hidden = nLeft > 0 || !isSaved;
    return;
  }
  element("figure").textContent = progress.figure;
  element("detail").textContent = progress.detail;
  element("seen").textContent = `; ${progress.nSeen} checked`;
  element("done").hidden = !progress.mayStop;
  element("finish").disabled = !isSaved || isFinishing;
  element("advice").textContent = nLeft
    ? `You may stop. The other ${nLeft} sperm are very unlikely to be normal.`
    : "Every sperm has a verdict.";
}

function show() {
  const nUnsaved = outbox.waiting.length;
  showCard();
  showVerdict(sperm[at]);
  showEnd();
  element("position").textContent = `Sperm ${at + 1} of ${sperm.length}.`;
  element("saving").textContent = nUnsaved || isFinishing ? "Saving…" : nChanges ? "All saved." : "";
  element("undo").disabled = !given.length || !!outbox.failure || isFinishing;
  element("failure").hidden = !outbox.failure && !finishFailure;
  element("retry").hidden = !outbox.failure;
  element("why").textContent = outbox.failure
    ? `Your last ${nUnsaved > 1 ? `${nUnsaved} verdicts are` : "verdict is"} not saved. ${outbox.failure}`
    : finishFailure;
}

const onClick = (id, action) => element(id)?.addEventListener("click", action);
for (const button of document.querySelectorAll("[data-verdict]")) {
  const { verdict, defect } = button.dataset;
  button.addEventListener("click", () => judge(verdict, defect ? [defect] : []));
}
onClick("undo", undo);
onClick("back", () => goTo(at - 1));
onClick("skip", () => goTo(at + 1));
onClick("retry", () => outbox.send());
onClick("finish", finish);
onClick("outline", () => {
  element("outline").ariaPressed = !element("judge").classList.toggle("no-outlines");
});

const dialog = element("defects");
const form = dialog.querySelector("form");
onClick("name-defects", () => {
  form.reset();
  dialog.showModal();
});
form.addEventListener("submit", (event) => {
  if (event.submitter.value) judge("abnormal", new FormData(form).getAll("defect"));
});

document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || dialog.open) return;
  // A key that is held down must not judge sperm after sperm.
  if (event.repeat && !event.key.startsWith("Arrow")) return;
  // On a keyboard of another alphabet, the key's place counts.
  const names = [event.key, event.key > "\u007f" ? event.code.replace("Key", "") : ""];
  const control = [...document.querySelectorAll("[data-key]")].find((each) =>
    names.some((name) => name.toLowerCase() === each.dataset.key),
  );
  if (!control || control.closest("[hidden]") || control.matches(":disabled")) return;
  event.preventDefault();
  control.click();
});
addEventListener("beforeunload", (event) => outbox.waiting.length && event.preventDefault());
if (!isBlind) setInterval(lookForOthers, LOOK_FOR_OTHERS_MS);
goTo(sperm.findIndex((each) => !each.said));
