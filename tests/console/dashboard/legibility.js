// Lists the page's text that has too little contrast, the cells that are out of view, and errors that are cut short.
() => {
  const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const luminance = (layers) => {
    for (const colour of layers) {
      canvas.fillStyle = colour;
      canvas.fillRect(0, 0, 1, 1);
    }
    const linear = (value) => (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4);
    const [red, green, blue] = [...canvas.getImageData(0, 0, 1, 1).data].map((byte) => linear(byte / 255));
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue;
  };
  const faults = [];
  for (const element of document.body.querySelectorAll("*")) {
    const text = [...element.childNodes].map((it) => (it.nodeType === Node.TEXT_NODE ? it.data : "")).join("").trim();
    if (!text || !element.checkVisibility()) continue;
    const styles = [];
    for (let it = element; it; it = it.parentElement) styles.unshift(getComputedStyle(it));
    const behind = styles.map((style) => style.backgroundColor);
    const ink = element instanceof SVGElement ? styles.at(-1).fill : styles.at(-1).color;
    const [dark, light] = [luminance(behind), luminance([...behind, ink])].sort((a, b) => a - b);
    const contrast = (light + 0.05) / (dark + 0.05);
    if (contrast < 4.5 || styles.some((style) => style.opacity < 1)) faults.push(`${contrast.toFixed(2)}: ${text}`);
  }
  for (const it of document.querySelectorAll("td, th, .pill, .error-class, #menu a, .tabs a")) {
    const cell = it.closest("td") ?? it;
    const isCut = cell.scrollWidth > cell.clientWidth + 1 && cell.clientWidth > 0;
    if (isCut || it.getBoundingClientRect().right > innerWidth) faults.push(`out of view: ${it.textContent.trim()}`);
  }
  return faults;
}
