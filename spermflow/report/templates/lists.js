// A page's whole state is in its address, so Back, Forward and a bookmark all show the same.
const byId = id => document.getElementById(id);
const state = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
const address = values =>
  "#" + new URLSearchParams(Object.entries(values).filter(([, value]) => value));
const grouped = number => number.toLocaleString("en");

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function setLink(link, values) {
  if (values) link.href = address(values);
  else link.removeAttribute("href");
}

// Returns the items of the page that the address names under `key`, and sets up the pagers.
function paged(items, size, key, pagers) {
  const last = Math.max(1, Math.ceil(items.length / size));
  const page = Math.min(Math.max(parseInt(state()[key]) || 1, 1), last);
  const shown = items.slice((page - 1) * size, page * size);
  const first = (page - 1) * size + 1;
  const range = last > 1 ? `${grouped(first)} to ${grouped(first + shown.length - 1)} of ` : "";
  for (const pager of pagers) {
    const [previous, count, next] = pager.children;
    setLink(previous, page > 1 && { ...state(), [key]: page - 1 });
    setLink(next, page < last && { ...state(), [key]: page + 1 });
    count.textContent = range + grouped(items.length);
    pager.hidden = last === 1;
  }
  return shown;
}

byId("print")?.addEventListener("click", () => print());

function choose(select, value) {
  select.value = value ?? "";
  if (select.selectedIndex < 0) select.selectedIndex = 0;
  return select.value;
}
