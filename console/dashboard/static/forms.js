// Keeps the ticks of a list across its pages and a cancelled confirmation, and ignores a double click's second half.

const STORED = "outbox-ticks";

const list = () => document.querySelector("form[data-ticks-of]");
const boxes = () => [...(list()?.querySelectorAll("[type=checkbox][name=tick]") ?? [])];

// Ticks belong to one filter, or an action could include letters that no page of the list shows.
function load() {
  const stored = JSON.parse(sessionStorage.getItem(STORED));
  return new Set(stored && stored.of === list()?.dataset.ticksOf ? stored.ticks : []);
}

function save(ticks) {
  sessionStorage.setItem(STORED, JSON.stringify({ of: list().dataset.ticksOf, ticks: [...ticks] }));
  show();
}

function show() {
  const count = document.getElementById("ticked");
  if (!count) return;
  const ticks = load();
  for (const box of boxes()) box.checked = ticks.has(box.value);
  const here = boxes().filter((box) => box.checked).length;
  list().querySelector("[data-ticks-all]").checked = here > 0 && here === boxes().length;
  const elsewhere = ticks.size > here ? `, ${ticks.size - here} not on this page` : "";
  const words = ticks.size ? `${ticks.size} ticked${elsewhere}` : "";
  if (count.textContent !== words) count.textContent = words;
}

document.addEventListener("change", ({ target }) => {
  if (!target.matches("[name=tick], [data-ticks-all]")) return;
  const ticks = load();
  for (const box of target.name ? [target] : boxes()) target.checked ? ticks.add(box.value) : ticks.delete(box.value);
  save(ticks);
});

document.addEventListener("reset", (event) => {
  if (event.target !== list()) return;
  event.preventDefault();
  save([]);
});

document.addEventListener("formdata", ({ target, formData }) => {
  if (target.matches("[data-uses-ticks]")) sessionStorage.removeItem(STORED);
  if (target !== list()) return;
  formData.delete("tick");
  for (const tick of load()) formData.append("tick", tick);
}, { capture: true });

document.addEventListener("click", (event) => {
  if (event.detail > 1 && event.target.closest("form[method=post] button")) event.preventDefault();
});

document.addEventListener("updated", show);
addEventListener("pageshow", show);
show();
