// Unpacks the library and the data, and draws the figures from the top, a frame at a time.

async function unpacked(id) {
  const text = atob(document.getElementById(id).textContent);
  const bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
}

const [library, data] = await Promise.all([unpacked("library"), unpacked("data")]);
document.head.append(element("script", library));
const { figures, tensors, total } = JSON.parse(data);
const browser = document.querySelector(".browser");
const { open = () => undefined, shown, isAddressed } = browser ? browse(browser, tensors, total) : {};

// The figures above grow as they are drawn. The addressed part stays in view until the reader does anything.
let addressedPart = isAddressed ? browser : document.getElementById(location.hash.slice(1));
for (const type of ["wheel", "touchstart", "pointerdown", "keydown"]) addEventListener(type, () => (addressedPart = null), { capture: true, passive: true });

await shown;
for (const figure of document.querySelectorAll("[data-figure]")) {
  addressedPart?.scrollIntoView();
  const drawn = figures[figure.dataset.figure];
  const peers = figures.filter((other) => other.topic?.title === drawn.topic?.title);
  await (drawn.topic ? drawHeat(figure, drawn, peers, open) : drawLines(figure, drawn));
  await new Promise((resume) => setTimeout(resume));
}
addressedPart?.scrollIntoView();
document.body.dataset.drawn = "true";
