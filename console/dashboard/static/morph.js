// Makes a node like another. Nodes are kept wherever they can be, and with them focus, ticks and open details.
// An element with an id only ever stands for the element with that id.

export function morph(node, wanted) {
  if (node.nodeType !== Node.ELEMENT_NODE) {
    if (node.nodeValue !== wanted.nodeValue) node.nodeValue = wanted.nodeValue;
  } else if (!node.hasAttribute("data-owned-by-script")) {
    morphAttributes(node, wanted);
    morphChildren(node, wanted);
  }
}

function morphAttributes(node, wanted) {
  for (const name of new Set([...node.getAttributeNames(), ...wanted.getAttributeNames()])) {
    const value = wanted.getAttribute(name);
    if (name === "open" || value === node.getAttribute(name)) continue;
    if (value === null) node.removeAttribute(name);
    else node.setAttribute(name, value);
  }
}

function morphChildren(node, wanted) {
  const byId = new Map([...node.children].filter((child) => child.id).map((child) => [child.id, child]));
  const wantedIds = new Set([...wanted.children].map((child) => child.id));
  for (const [id, child] of byId) if (!wantedIds.has(id)) child.remove();
  let here = node.firstChild;
  for (const child of [...wanted.childNodes]) {
    const twin = child.id ? byId.get(child.id) : here;
    const fits = twin && twin.nodeName === child.nodeName && twin.id === child.id;
    byId.delete(child.id);
    if (fits) morph(twin, child);
    // Moving a node takes the focus from it, so the nodes before it make way instead.
    if (fits && twin.contains(document.activeElement)) here = removeUpTo(here, twin);
    if (fits && twin === here) here = here.nextSibling;
    else node.insertBefore(fits ? twin : child, here);
  }
  removeUpTo(here, null);
}

function removeUpTo(first, end) {
  while (first !== end) {
    const next = first.nextSibling;
    first.remove();
    first = next;
  }
  return end;
}
