// The review page's script. page.py writes the rows, and leaves out each key that is empty.
// A user's text only ever becomes a text node, and a user's names are only ever the keys of a Map.
"use strict";

const PAGE_SIZE = 48; // browsers allow only some hundreds of loaded clips
const MOST_CHOICES = 200; // a label with more values gets a search box, and not a list
const LONG_TEXT = 240; // characters, past which a text is folded
const FOLDER = location.pathname.replace(/index\.html$/, "");
const MARKS_KEY = `visualgen marks ${FOLDER}`;
const VIEW_KEY = `visualgen view ${FOLDER}`;

const byId = (id) => document.getElementById(id);
const rows = JSON.parse(byId("rows").textContent);
const rowsByNumber = new Map(rows.map((row) => [row.row, row]));
const form = byId("view");
const fields = form.elements;
const collator = new Intl.Collator(undefined, { numeric: true });
const isWide = matchMedia("(min-width: 700px)").matches;
const labelFields = new Map(); // by the label's name
const rowOfCard = new WeakMap();

let marks = new Set();
let shown = []; // the rows that pass the filters, sorted
let page = 1;

// Small helpers

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children.filter(Boolean)); // a string becomes a text node
  return made;
}

/** Make an element for a user's text, which may run from right to left. */
function text(tag, className, content) {
  return Object.assign(element(tag, className), { textContent: content, dir: "auto" });
}

function button(className, label, onclick) {
  return Object.assign(element("button", className, label), { type: "button", onclick });
}

const count = (number) => number.toLocaleString("en");
const lookUp = (pairs, name) => pairs?.find(([key]) => key === name)?.[1] ?? null;
const fileName = (media) => decodeURIComponent(media.url.split("/").pop());
const canMark = (row) => Boolean(row.mark && row.result);
const isMarked = (row) => canMark(row) && marks.has(row.mark);

function formatScore(value) {
  if (value === null) return "none";
  return String(Number.isInteger(value) ? value : Number(value.toPrecision(4)));
}

// Marks

function loadMarks() {
  try {
    marks = new Set(JSON.parse(localStorage.getItem(MARKS_KEY)));
  } catch {
    // Storage is turned off, or holds something else. Saving says so if it fails too.
  }
}

function setMarks(chosen, marked) {
  for (const row of chosen.filter(canMark)) {
    if (marked) marks.add(row.mark);
    else marks.delete(row.mark);
  }
  saveMarks();
}

/** Mark or unmark all that the filters show. One slip could lose an hour's marks, so this can be undone. */
function setAllMarks(marked) {
  const changed = shown.filter((row) => isMarked(row) !== marked);
  setMarks(changed, marked);
  byId("undo").hidden = false;
  byId("undo").onclick = () => setMarks(changed, !marked);
}

function saveMarks() {
  byId("undo").hidden = true;
  try {
    localStorage.setItem(MARKS_KEY, JSON.stringify([...marks]));
    byId("unsaved").hidden = true;
  } catch {
    byId("unsaved").hidden = false;
  }
  showMarks();
}

/** Show the marks without drawing the cards again, so that clips play on and the focus stays. */
function showMarks() {
  for (const card of document.querySelectorAll(".card")) {
    const marked = isMarked(rowOfCard.get(card));
    card.classList.toggle("is-marked", marked);
    const box = card.querySelector(".mark input");
    if (box) box.checked = marked;
  }
  const total = rows.filter(isMarked).length;
  byId("count-marked").textContent = count(total);
  byId("marked").textContent = `${count(total)} marked`;
  byId("marks").hidden = total === 0;

  const markable = shown.filter(canMark).length;
  const marked = shown.filter(isMarked).length;
  byId("mark-all").textContent = `Mark all ${count(markable)}`;
  byId("mark-all").hidden = markable === 0;
  byId("unmark-all").textContent = `Unmark ${count(marked)}`;
  byId("unmark-all").hidden = marked === 0;
}

function downloadMarks() {
  const lines = rows.filter(isMarked).map((row) => `${fileName(row.result)}\n`);
  const href = URL.createObjectURL(new Blob([...new Set(lines)], { type: "text/plain" }));
  Object.assign(element("a"), { href, download: "rejects.txt" }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
  byId("command").open = true;
}

// Clips, which load when they come into view and play only while they are in it

const clipsInView = new Set();
const clipWatcher = new IntersectionObserver((changes) => {
  for (const { target: clip, isIntersecting } of changes) {
    if (isIntersecting && clip.isConnected) {
      if (!clip.src) clip.src = clip.dataset.source;
      clipsInView.add(clip);
    } else {
      clipsInView.delete(clip);
    }
    playOrPause(clip);
  }
});

function playOrPause(clip) {
  if (byId("play").checked && clipsInView.has(clip)) clip.play().catch(() => {}); // its controls still work
  else clip.pause();
}

/** Replace the cards in `parent`. A removed clip would keep its player until it is collected, so each is unloaded. */
function replaceCards(parent, shownRows) {
  for (const clip of parent.querySelectorAll("video")) {
    clipWatcher.unobserve(clip);
    clipsInView.delete(clip);
    clip.removeAttribute("src");
    clip.load();
  }
  parent.replaceChildren(...shownRows.map(drawCard));
  showMarks();
}

// Cards

function drawLink(media, label) {
  const link = text("a", "", label ?? fileName(media));
  return Object.assign(link, { href: media.url, target: "_blank", title: fileName(media) });
}

function drawMedia(media, description, aspect) {
  const frame = element("div", "frame");
  if (aspect) frame.style.aspectRatio = Math.min(Math.max(aspect, 0.75), 2.5);
  const explain = (why) => frame.replaceChildren(element("p", "", why), drawLink(media));
  if (!media.tag) {
    explain("This file has no preview.");
    return frame;
  }
  const source = media.preview ?? media.url;
  const shows = element(media.tag);
  shows.onerror = () => explain("This file is missing, or the browser cannot show it.");
  if (media.tag === "img") {
    Object.assign(shows, { loading: "lazy", alt: description, src: source });
  } else {
    // A browser starts a clip unasked only if it is muted. Its controls turn the sound on.
    Object.assign(shows, { controls: true, loop: true, muted: true, playsInline: true, ariaLabel: description });
    shows.dataset.source = source;
    clipWatcher.observe(shows);
  }
  frame.append(shows);
  return frame;
}

function drawLongText(className, content) {
  if (!content) return null;
  const paragraph = text("p", "", content);
  const block = element("div", className, paragraph);
  if (content.length > LONG_TEXT || content.split("\n").length > 4) {
    paragraph.className = "folded";
    const more = button("link", "Show more", () => {
      more.textContent = paragraph.classList.toggle("folded") ? "Show more" : "Show less";
    });
    block.append(more);
  }
  return block;
}

function drawTags(status, flags = [], labels = []) {
  const tags = flags.map((flag) => text("span", "tag flagged", flag));
  if (status) tags.unshift(element("span", `tag ${status}`, status));
  for (const [name, value] of labels) {
    tags.push(element("span", "tag label", text("span", "quiet", name), text("span", "", value)));
  }
  return tags.length ? element("div", "tags", ...tags) : null;
}

function drawScores(scores, row) {
  if (!scores) return null;
  const list = element("dl", "scores");
  for (const [name, value] of scores) {
    const twin = row && name === "duplicate_of" && rowsByNumber.get(value);
    const shows = twin ? button("link", `row ${value}`, () => showPair(row, twin)) : formatScore(value);
    const isChosen = [fields.sort.value, fields.score.value].includes(`=${name}`);
    const number = Object.assign(element("dd", "", shows), { title: value ?? "" });
    list.append(element("div", isChosen ? "chosen" : "", text("dt", "", name), number));
  }
  return list;
}

function drawInputs(row) {
  const figures = (row.inputs ?? [])
    .filter(([, media]) => media.tag)
    .map(([role, media]) => {
      const caption = element("figcaption", "", drawLink(media, `input ${role}`));
      return element("figure", "", drawMedia(media, `The input ${role} of row ${row.row}`, row.aspect), caption);
    });
  return figures.length ? element("div", "inputs", ...figures) : null;
}

function drawAttempt(row, attempt, { withMedia }) {
  const number = row.history.indexOf(attempt) + 1;
  const link = attempt.result ? drawLink(attempt.result, "file") : element("span", "", "file removed");
  return element(
    "div",
    "attempt",
    withMedia && attempt.result && drawMedia(attempt.result, `Attempt ${number} of row ${row.row}`, row.aspect),
    element("div", "facts", element("b", "", `Attempt ${number}`), text("span", "", `seed ${attempt.seed}`), link),
    drawLongText("note rejected", attempt.reason),
    drawTags(null, attempt.flags),
    drawScores(attempt.scores),
  );
}

/** List earlier attempts, newest first. They are drawn when the list is first opened. */
function drawHistory(row, attempts) {
  if (!attempts.length) return null;
  const title = `${attempts.length} earlier ${attempts.length === 1 ? "attempt" : "attempts"}`;
  const list = element("details", "history", element("summary", "", title));
  const fill = () => list.append(...attempts.map((one) => drawAttempt(row, one, { withMedia: true })).reverse());
  list.addEventListener("toggle", fill, { once: true });
  return list;
}

function drawFacts(row) {
  const facts = [`row ${row.row}`, `line ${row.line}`, row.mode?.replace("_", " ")];
  if (row.seed) facts.push(`seed ${row.seed}`);
  if (row.setup) facts.push(`set-up ${row.setup}`);
  const links = [];
  if (row.result) links.push(drawLink(row.result, `${fileName(row.result).split(".").pop()} file`));
  if (row.actions) links.push(drawLink(row.actions, "actions"));
  for (const [role, media] of row.inputs ?? []) {
    if (!media.tag) links.push(drawLink(media, `input ${role}`));
  }
  return element("div", "facts", ...facts.filter(Boolean).map((fact) => text("span", "", fact)), ...links);
}

function drawMarkBox(row) {
  const box = Object.assign(element("input"), { type: "checkbox", ariaLabel: `Mark row ${row.row}` });
  box.onchange = () => setMarks([row], box.checked);
  return element("label", "mark", box, "Mark");
}

function drawCard(row) {
  const earlier = [...(row.history ?? [])];
  const rejected = row.status === "rejected" ? earlier.pop() : null; // such a row has no result of its own
  const result = row.result ?? rejected?.result;
  const body = element(
    "div",
    "body",
    element("div", "title", text("h2", "", row.id ?? ""), canMark(row) && drawMarkBox(row)),
    drawLongText("prompt", row.prompt),
    drawTags(row.status === "done" ? null : row.status, row.flags, row.labels),
    drawLongText("note error", row.error),
    ...(row.warnings ?? []).map((warning) => drawLongText("note warning", warning)),
    ...(row.scoreErrors ?? []).map(([name, error]) => drawLongText("note error", `The scorer ${name}: ${error}`)),
    drawScores(row.scores, row),
    rejected && drawAttempt(row, rejected, { withMedia: false }),
    drawInputs(row),
    drawHistory(row, earlier),
    drawFacts(row),
  );
  const media = result && drawMedia(result, `The result of row ${row.row}`, row.aspect);
  const card = element("article", "card", media, body);
  card.tabIndex = -1;
  card.dataset.row = row.row;
  rowOfCard.set(card, row);
  return card;
}

function showPair(row, twin) {
  replaceCards(byId("pair-cards"), [row, twin]);
  if (!byId("pair").open) byId("pair").showModal();
}

// Filters. An option's value is "=" and then a user's text, which tells that from our own options.

function tally(values) {
  const counts = new Map();
  for (const value of values) counts.set(value, (counts.get(value) ?? 0) + 1);
  return counts;
}

function addChoices(select, counts) {
  for (const value of [...counts.keys()].sort(collator.compare)) {
    select.add(new Option(`${value} (${count(counts.get(value))})`, `=${value}`));
  }
}

function drawLabelField(name, counts) {
  if (counts.size > MOST_CHOICES) return Object.assign(element("input"), { type: "search", placeholder: "contains" });
  const select = element("select", "", new Option("any", ""));
  addChoices(select, counts);
  const without = rows.length - [...counts.values()].reduce((sum, number) => sum + number);
  if (without > 0) select.add(new Option(`not given (${count(without)})`, "none"));
  return select;
}

function drawFields() {
  const labelValues = new Map();
  for (const [name, value] of rows.flatMap((row) => row.labels ?? [])) {
    if (!labelValues.has(name)) labelValues.set(name, []);
    labelValues.get(name).push(value);
  }
  for (const [name, values] of labelValues) {
    const field = Object.assign(drawLabelField(name, tally(values)), { name: `label ${name}` });
    labelFields.set(name, field);
    byId("label-fields").append(element("label", "", text("span", "", name), field));
  }

  addChoices(fields.flag, tally(rows.flatMap((row) => row.flags ?? [])));
  fields.flag.add(new Option("no flag", "none"));
  fields.flag.add(new Option("has a warning", "warning"));
  fields.flag.add(new Option("has a scorer's error", "scoreError"));
  fields.flag.add(new Option("was rejected before", "history"));

  const setups = tally(rows.map((row) => row.setup).filter(Boolean));
  addChoices(fields.setup, setups);
  byId("setup-field").hidden = setups.size === 0;

  for (const name of new Set(rows.flatMap((row) => (scoresOf(row) ?? []).map(([name]) => name)))) {
    fields.score.add(new Option(name, `=${name}`));
    fields.sort.add(new Option(name, `=${name}`));
    byId("score-fields").hidden = false;
  }
}

/** Return the scores that a row's card shows: a rejected row's are those of its last attempt. */
function scoresOf(row) {
  return row.status === "rejected" ? row.history?.at(-1).scores : row.scores;
}

function searchedText(row) {
  row.searched ??= [
    [row.id, row.prompt, row.error, row.seed, row.mode, row.result && fileName(row.result)],
    [row.labels, row.flags, row.warnings, row.scoreErrors, row.history?.map((attempt) => attempt.reason)],
  ]
    .flat(3)
    .join("\n")
    .toLowerCase();
  return row.searched;
}

function flagTest(choice) {
  if (choice === "none") return (row) => !row.flags;
  if (choice === "warning") return (row) => row.warnings;
  if (choice === "scoreError") return (row) => row.scoreErrors;
  if (choice === "history") return (row) => row.history;
  return (row) => row.flags?.includes(choice.slice(1));
}

function labelTest(name, field) {
  const choice = field.value;
  if (field.type === "search") return (row) => lookUp(row.labels, name)?.toLowerCase().includes(choice.toLowerCase());
  const wanted = choice === "none" ? null : choice.slice(1);
  return (row) => lookUp(row.labels, name) === wanted;
}

function scoreTest(name) {
  const least = fields.least.value === "" ? -Infinity : fields.least.valueAsNumber;
  const most = fields.most.value === "" ? Infinity : fields.most.valueAsNumber;
  return (row) => {
    const value = lookUp(scoresOf(row), name);
    return value !== null && least <= value && value <= most;
  };
}

/** Return a test for each filter that is set. */
function readFilters() {
  const status = fields.status.value;
  const setup = fields.setup.value;
  const tests = [];
  if (status) tests.push((row) => row.status === status);
  if (fields.flagged.checked) tests.push((row) => row.flags);
  if (fields.marked.checked) tests.push(isMarked);
  if (fields.flag.value) tests.push(flagTest(fields.flag.value));
  if (setup) tests.push((row) => row.setup === setup.slice(1));
  if (fields.score.value) tests.push(scoreTest(fields.score.value.slice(1)));
  for (const [name, field] of labelFields) {
    if (field.value) tests.push(labelTest(name, field));
  }
  for (const word of fields.search.value.toLowerCase().split(/\s+/).filter(Boolean)) {
    tests.push((row) => searchedText(row).includes(word));
  }
  return tests;
}

/** Sort as the fields say. Rows without the score come last either way. */
function sorted(chosen) {
  const choice = fields.sort.value;
  const sign = fields.order.value ? -1 : 1;
  if (!choice) return sign > 0 ? chosen : chosen.reverse();
  if (choice === "id") return chosen.sort((a, b) => sign * collator.compare(a.id ?? "", b.id ?? ""));
  const scored = chosen.map((row) => ({ row, value: lookUp(scoresOf(row), choice.slice(1)) }));
  const present = scored.filter(({ value }) => value !== null).sort((a, b) => sign * (a.value - b.value));
  return [...present, ...scored.filter(({ value }) => value === null)].map(({ row }) => row);
}

/** Offer a range only once a score is chosen, with that score's lowest and highest value as hints. */
function showScoreRange() {
  const choice = fields.score.value;
  const values = choice ? rows.map((row) => lookUp(scoresOf(row), choice.slice(1))).filter((v) => v !== null) : [];
  fields.least.disabled = !choice;
  fields.most.disabled = !choice;
  fields.least.placeholder = values.length ? formatScore(values.reduce((a, b) => Math.min(a, b))) : "";
  fields.most.placeholder = values.length ? formatScore(values.reduce((a, b) => Math.max(a, b))) : "";
}

// The view: filters, order and page. It outlasts a reload of its tab.

const lastPage = () => Math.max(1, Math.ceil(shown.length / PAGE_SIZE));

function applyView(wantedPage = 1) {
  const tests = readFilters();
  shown = sorted(rows.filter((row) => tests.every((test) => test(row))));
  byId("reset").hidden = tests.length === 0;
  showScoreRange();
  showPage(wantedPage);
}

function showPage(wanted) {
  page = Math.min(Math.max(Math.trunc(wanted) || 1, 1), lastPage());
  const start = (page - 1) * PAGE_SIZE;
  const onPage = shown.slice(start, start + PAGE_SIZE);
  replaceCards(byId("cards"), onPage);
  const range = lastPage() > 1 ? `${count(start + 1)} to ${count(start + onPage.length)} of ` : "";
  const total = `${count(shown.length)} ${shown.length === 1 ? "row" : "rows"}`;
  byId("shown").textContent = shown.length ? range + total : "No row matches";
  byId("pages").hidden = lastPage() === 1;
  byId("page").value = page;
  byId("last-page").textContent = count(lastPage());
  byId("previous").disabled = page === 1;
  byId("next").disabled = page === lastPage();
  saveView();
}

function turnTo(wanted) {
  showPage(wanted);
  byId("cards").firstElementChild?.focus({ preventScroll: true });
  byId("top").scrollIntoView();
}

function saveView() {
  try {
    const view = { page, play: byId("play").checked, values: [...new FormData(form)] };
    sessionStorage.setItem(VIEW_KEY, JSON.stringify(view));
  } catch {
    // Storage is turned off, so a reload starts afresh.
  }
}

/** Set the fields as they were, but for choices that the set no longer has. Returns the page. */
function restoreView() {
  try {
    const view = JSON.parse(sessionStorage.getItem(VIEW_KEY));
    const values = new Map(view.values);
    for (const field of fields) {
      if (!values.has(field.name)) continue;
      if (["radio", "checkbox"].includes(field.type)) field.checked = field.value === values.get(field.name);
      else field.value = values.get(field.name);
      if (field.selectedIndex < 0) field.selectedIndex = 0;
    }
    byId("play").checked = view.play;
    return view.page;
  } catch {
    return 1;
  }
}

function clearFilters() {
  const sort = fields.sort.value;
  const order = fields.order.value;
  form.reset();
  fields.sort.value = sort;
  fields.order.value = order;
  applyView();
}

// Keys

/** Move the focus to the next card or the one before, on another page if need be. */
function stepFrom(card, step) {
  const cards = byId("cards");
  let next = cards.firstElementChild;
  if (card) next = step > 0 ? card.nextElementSibling : card.previousElementSibling;
  if (!next && card?.parentElement === cards && page + step >= 1 && page + step <= lastPage()) {
    showPage(page + step);
    next = step > 0 ? cards.firstElementChild : cards.lastElementChild;
  }
  next?.focus({ preventScroll: true });
  next?.scrollIntoView({ block: "nearest" });
}

function onKey(event) {
  const isTyping = event.target.matches("select, input[type=search], input[type=number]");
  if (isTyping || event.ctrlKey || event.metaKey || event.altKey) return;
  const card = event.target.closest(".card");
  const key = event.key.toLowerCase();
  if (key === "j" || key === "k") {
    stepFrom(card, key === "j" ? 1 : -1);
  } else if (key === "m" && card) {
    const row = rowOfCard.get(card);
    setMarks([row], !isMarked(row));
  } else if (key === "/") {
    byId("filters").open = true;
    fields.search.focus();
  } else {
    return;
  }
  event.preventDefault();
}

// Start

form.oninput = (event) => {
  if (event.target === fields.score) {
    fields.least.value = ""; // one score's range means nothing for another
    fields.most.value = "";
  }
  applyView();
};
form.onsubmit = (event) => event.preventDefault();
byId("reset").onclick = clearFilters;
byId("previous").onclick = () => turnTo(page - 1);
byId("next").onclick = () => turnTo(page + 1);
byId("page").onchange = (event) => turnTo(event.target.valueAsNumber);
byId("mark-all").onclick = () => setAllMarks(true);
byId("unmark-all").onclick = () => setAllMarks(false);
byId("download").onclick = downloadMarks;
byId("close").onclick = () => byId("pair").close();
byId("pair").onclose = () => replaceCards(byId("pair-cards"), []);
byId("play").onchange = () => {
  clipsInView.forEach(playOrPause);
  saveView();
};
document.onkeydown = onKey;
window.onstorage = () => {
  loadMarks(); // another tab has changed them
  showMarks();
};

byId("filters").open = isWide;
byId("command").open = isWide;
byId("play").checked = !matchMedia("(prefers-reduced-motion: reduce)").matches;
loadMarks();
drawFields();
applyView(restoreView());
