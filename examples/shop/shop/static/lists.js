// Fetch a list again for as long as some row of it waits for background work.
const list = document.querySelector("[data-source]");
let shown;

async function refresh() {
  const response = await fetch(list.dataset.source);
  const html = await response.text();
  if (response.ok && html !== shown) list.innerHTML = shown = html;
}

while (list.querySelector("[data-waiting]")) {
  await new Promise((resolve) => setTimeout(resolve, 1000));
  await refresh().catch(() => {}); // the shop may be restarting
}
