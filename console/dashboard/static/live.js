// Fetches the page again and again, and brings its [data-live] regions up to date in place.
// Forms that take typing are outside those regions. A region that is in use is left as it is.
"use strict";

const EVERY_MS = 2000;
const TIMEOUT_MS = 20000;
const STALE_MS = 15000;

const mode = document.body.dataset.updates;
const indicator = document.getElementById("updates");
const banner = document.getElementById("stale");
const readAt = (page) => Date.now() - 1000 * page.body.dataset.age;

let freshAt = readAt(document);
let trouble = null;
let paused = false;
let deferring = false;
let fetching = false;
let triedAt = Date.now();
let watchedSince = Date.now();

function isInUse(region) {
  const selection = getSelection();
  const selected = !selection.isCollapsed && selection.getRangeAt(0).intersectsNode(region);
  return selected || region.querySelector("input:checked, [data-still-under-pointer]:hover") !== null;
}

// Nodes are kept wherever they can be, and with them focus, scroll position and open details.
function morph(node, wanted) {
  if (node.nodeType !== Node.ELEMENT_NODE) {
    if (node.nodeValue !== wanted.nodeValue) node.nodeValue = wanted.nodeValue;
    return;
  }
  for (const name of new Set([...node.getAttributeNames(), ...wanted.getAttributeNames()])) {
    const value = wanted.getAttribute(name);
    if (name === "open" || value === node.getAttribute(name)) continue;
    if (value === null) node.removeAttribute(name);
    else node.setAttribute(name, value);
  }
  const ids = new Set([...wanted.children].map((child) => child.id));
  for (const child of [...node.children]) if (child.id && !ids.has(child.id)) child.remove();
  let here = node.firstChild;
  for (const child of [...wanted.childNodes]) {
    const twin = child.id ? [...node.children].find((each) => each.id === child.id) : here;
    const fits = twin && twin.nodeName === child.nodeName && twin.id === child.id;
    if (fits) morph(twin, child);
    if (fits && twin === here) here = here.nextSibling;
    else node.insertBefore(fits ? twin : child, here);
  }
  while (here) {
    const next = here.nextSibling;
    here.remove();
    here = next;
  }
}

function apply(page) {
  deferring = false;
  for (const region of document.querySelectorAll("[data-live]")) {
    const wanted = page.getElementById(region.id);
    if (isInUse(region)) deferring = true;
    else if (wanted) morph(region, wanted);
  }
  freshAt = readAt(page);
}

async function refresh() {
  fetching = true;
  try {
    const response = await fetch(location.href, { signal: AbortSignal.timeout(TIMEOUT_MS) });
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    const failure = [...page.querySelectorAll("#failure h1, #failure p:first-of-type")].map((it) => it.textContent);
    if (mode === "until-recovered" && response.status !== 503) return location.reload();
    if (response.status === 401) trouble = "Your session has ended. Load the page again to sign in.";
    else if (!page.body.dataset.age) trouble = `Something else answered, with status ${response.status}.`;
    else trouble = response.ok ? null : failure.join(": ");
    if (!paused && (!trouble || mode === "until-recovered")) apply(page);
  } catch {
    trouble = "The dashboard's server does not answer.";
  } finally {
    fetching = false;
    triedAt = Date.now();
    show();
  }
}

function show() {
  const late = Date.now() - Math.max(freshAt, watchedSince) > STALE_MS;
  const stale = mode === "yes" && !paused && (trouble !== null || late);
  const since = `${new Date(freshAt).toISOString().slice(11, 19)} UTC`;
  const state = paused ? "paused" : stale || mode !== "yes" ? "stale" : deferring ? "deferring" : "live";
  const words = { paused: `Paused at ${since}`, stale: "Not live", deferring: "Paused while in use", live: "Live" };
  const warning = stale ? `This data is from ${since}, and is not being updated. ${trouble ?? "The server is slow."}` : "";
  indicator.className = state;
  if (indicator.textContent !== words[state]) indicator.textContent = words[state];
  if (banner.textContent !== warning) banner.textContent = warning;
  banner.hidden = !stale;
  document.body.classList.toggle("stale", stale);
}

function tick() {
  if (document.hidden || paused) watchedSince = Date.now();
  else if (!fetching && Date.now() - triedAt >= EVERY_MS) refresh();
  show();
}

document.addEventListener("change", ({ target }) => {
  if (!target.matches("[data-ticks-all]")) return;
  for (const box of target.form.querySelectorAll("[name=tick]")) box.checked = target.checked;
});
document.querySelector("#menu [aria-current]")?.scrollIntoView({ block: "nearest", inline: "center" });

if (mode !== "no") {
  indicator.hidden = false;
  indicator.addEventListener("click", () => {
    paused = !paused;
    tick();
  });
  setInterval(tick, 250);
  show();
}
