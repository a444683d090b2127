// Lists the rows of Troubleshooting that match the query, above Sphinx's own results. See message_search.py.

const FEWEST_WORDS = 2; // one word is a topic, and not part of a message
const MOST_ROWS = 5;

// Lower-case words between single spaces, so that quotes, punctuation and line breaks do not matter.
function words(text) {
  return ` ${(text.toLowerCase().match(/[\p{L}\p{N}]+/gu) ?? []).join(" ")} `;
}

// How many characters the query shares with the message: it may hold the whole message, or be a part of it.
function overlap(query, message) {
  const fixedParts = message.split("...").map((part) => words(part).trim()).filter(Boolean);
  if (new RegExp(` ${fixedParts.join(".*")}`).test(query)) return fixedParts.join(" ").length;
  const isLongEnough = query.trim().split(" ").length >= FEWEST_WORDS;
  return isLongEnough && words(message).includes(query) ? query.trim().length - 1 : 0;
}

function findRows(query) {
  const matches = [];
  for (const row of TROUBLESHOOTING_ROWS) {
    const scored = row.messages.map((message) => ({ row, message, score: overlap(query, message) }));
    matches.push(scored.sort((a, b) => b.score - a.score)[0]);
  }
  return matches.filter((match) => match.score > 0).sort((a, b) => b.score - a.score).slice(0, MOST_ROWS);
}

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

document.addEventListener("DOMContentLoaded", () => {
  const query = words(new URLSearchParams(location.search).get("q") ?? "");
  const items = findRows(query).map(({ row, message }) =>
    element("li", {}, element("a", { href: row.url }, `Troubleshooting: ${message}`), element("p", {}, row.advice)),
  );
  if (items.length) {
    const list = element("ul", { className: "search" }, ...items);
    const section = element("div", { id: "known-messages" }, element("h2", {}, "Known messages"), list);
    document.getElementById("search-results").before(section);
  }
});
