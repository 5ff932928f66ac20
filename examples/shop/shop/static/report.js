const bar = document.querySelector("progress");

async function refresh() {
  const response = await fetch(bar.dataset.source);
  const { state, done, total } = await response.json();
  bar.value = state === "ready" ? 1 : done / (total || 1);
  document.querySelector("#count").textContent = `${done.toLocaleString("en")} of ${total.toLocaleString("en")} orders`;
  return state;
}

async function poll() {
  const state = await refresh().catch(() => "unreachable");
  for (const element of document.querySelectorAll("[data-when]")) {
    element.hidden = !element.dataset.when.split(" ").includes(state);
  }
  if (state !== "ready" && state !== "cancelled") setTimeout(poll, 300);
}

poll();
