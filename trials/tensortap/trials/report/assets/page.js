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
const open = tensors.length ? browse(document.querySelector(".browser"), tensors, total) : () => undefined;

for (const figure of document.querySelectorAll("[data-figure]")) {
  const drawn = figures[figure.dataset.figure];
  const peers = figures.filter((other) => other.topic?.title === drawn.topic?.title);
  await (drawn.topic ? drawHeat(figure, drawn, peers, open) : drawLines(figure, drawn));
  await new Promise((resume) => setTimeout(resume));
}
if (!document.querySelector(".detail h3")) {
  const first = tensors.find((tensor) => tensor.kind === "weight") ?? tensors[0];
  await open(first?.name, false);
}
document.body.dataset.drawn = "true";
