// Fetches the page again and again, and brings its [data-live] regions up to date in place.
// Forms that take typing are outside those regions. A region that is in use is left as it is, and says since when.
import { morph } from "./morph.js";

const EVERY_MS = 1000 * document.body.dataset.every;
const TIMEOUT_MS = 20000;
const STALE_MS = 15000;
const RELATIVE_MS = 3 * EVERY_MS; // for how long "2 s ago" is near enough to the truth

const mode = document.body.dataset.updates;
const indicator = document.getElementById("updates");
const banner = document.getElementById("stale");
const readAt = (page) => Date.now() - 1000 * page.body.dataset.age;

let freshAt = readAt(document);
const heldSince = new Map(); // for each region that is in use, when its data was read
let trouble = null;
let paused = false;
let fetching = false;
let triedAt = Date.now();
let watchedSince = Date.now();

function isInUse(region, wanted) {
  const selection = getSelection();
  if (!selection.isCollapsed && selection.getRangeAt(0).intersectsNode(region)) return true;
  const focused = region.querySelector(":focus");
  // Under traffic each update replaces all such rows, so they stay while somebody reads them or is about to click one.
  const rows = region.querySelector("[data-moving-rows]");
  if (rows && (rows.matches(":hover, :focus-within") || rows.getBoundingClientRect().top < 0)) return true;
  // If the row that has the keyboard's focus went, the next key press would act on another, or start from the top.
  return Boolean(focused?.matches(":focus-visible")) && !wanted.ownerDocument.getElementById(focused.closest("[id]").id);
}

function apply(page) {
  for (const region of document.querySelectorAll("[data-live]")) {
    const wanted = page.getElementById(region.id);
    if (!wanted) continue;
    if (isInUse(region, wanted)) {
      if (!heldSince.has(region)) heldSince.set(region, freshAt);
    } else {
      heldSince.delete(region);
      morph(region, wanted);
    }
  }
  freshAt = readAt(page);
  document.dispatchEvent(new Event("updated"));
}

// The next update of a region brings its relative times back.
function showExactTimes(region) {
  for (const time of region.querySelectorAll("time[data-exact]")) {
    if (time.firstChild.nodeValue !== time.dataset.exact) time.firstChild.nodeValue = time.dataset.exact;
  }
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
  const since = `${new Date(Math.min(freshAt, ...heldSince.values())).toISOString().slice(11, 19)} UTC`;
  const state = paused ? "paused" : stale || mode !== "yes" ? "stale" : heldSince.size ? "deferring" : "live";
  const words = { paused: `Paused at ${since}`, stale: "Not live", deferring: `In use, as of ${since}`, live: "Live" };
  const warning = stale ? `This data is as of ${since}, and is not being updated. ${trouble ?? "The server is slow."}` : "";
  if (stale || paused) showExactTimes(document);
  for (const [region, at] of heldSince) if (Date.now() - at > RELATIVE_MS) showExactTimes(region);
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
