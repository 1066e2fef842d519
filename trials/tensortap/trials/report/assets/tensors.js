// The searchable list of tensors, and the charts of the one that is chosen.

const PANELS = [
  { title: "Value", statistics: { value: "" }, scale: "auto" },
  { title: "Range", statistics: { max: "max", mean: "mean", min: "min" }, scale: "linear" },
  { title: "L2 norm", statistics: { l2: "" }, scale: "auto" },
  { title: "Standard deviation", statistics: { std: "" }, scale: "auto" },
  { title: "Update ratio", statistics: { update_ratio: "" }, scale: "log" },
  { title: "Shares", statistics: { zero_share: "zeros", dead_units: "dead units", saturated: "saturated" }, scale: "share" },
  { title: "Elements that are NaN or Inf", statistics: { nonfinite_count: "" }, scale: "linear", from_zero: true },
];
const NO_HISTOGRAM = "It has no histograms. To get them, add histogram to the config's reductions, or save its values.";

function chartsOf(tensor) {
  const curves = new Map(tensor.curves);
  const others = [...curves.keys()].filter((name) => !PANELS.some((panel) => name in panel.statistics));
  return [...PANELS, ...others.map((name) => ({ title: name, statistics: { [name]: "" }, scale: "auto" }))]
    .map((panel) => ({
      ...panel,
      axis: tensor.axis, marks: tensor.marks, aligned: true,
      lines: Object.entries(panel.statistics).flatMap(([name, word]) =>
        (curves.get(name) ?? []).map((line) => ({ ...line, label: [line.label, word].filter(Boolean).join(": ") }))),
    }))
    .filter((chart) => chart.lines.length);
}

// One ridge for each step, the latest in front. Each is scaled to its own highest bin.
function drawHistograms(figure, title, histograms, steps, shade) {
  const { area } = frame(figure, title);
  area.style.height = "250px";
  const traces = histograms.map(([step, low, high, counts], row) => {
    const edge = (bin) => low + ((high - low) * bin) / counts.length;
    const bins = [...counts.keys()].flatMap((bin) => [bin, bin]);
    const most = Math.max(...counts, 1);
    const heights = bins.map((bin) => (2.2 * counts[bin]) / most - row);
    const text = bins.map((bin) => `${grouped(counts[bin])} from ${number(edge(bin), 4)} to ${number(edge(bin + 1), 4)}<br>at ${grouped(step)}`);
    return {
      x: [low, ...bins.map((bin, index) => edge(bin + (index % 2))), high], y: [-row, ...heights, -row], mode: "lines",
      fill: "toself", fillcolor: `${shade}44`, line: { color: shade, width: 1 }, hoveron: "points", hoverinfo: "text", hovertext: ["", ...text, ""],
    };
  });
  const ticks = { tickvals: histograms.map((_, row) => -row), ticktext: histograms.map(([step]) => `${grouped(step)} `) };
  const yaxis = axis({ title: { text: steps }, tickfont: { size: 10 }, fixedrange: true, ...ticks });
  return plot(area, traces, { xaxis: axis({ title: { text: "value", standoff: 4 }, fixedrange: true }), yaxis });
}

async function drawDetail(detail, tensor) {
  detail.querySelectorAll(".plot").forEach((area) => Plotly.purge(area));
  const charts = chartsOf(tensor);
  const facts = [tensor.kind.replace("_", " "), tensor.layer_type, tensor.dtype, tensor.shape?.join(" × ")].filter(Boolean);
  const isScalar = tensor.curves.some(([name]) => name === "value");
  const lacking = !charts.length ? ["Only its shape, or text, was saved."] : isScalar || tensor.histograms.length ? [] : [NO_HISTOGRAM];
  const figures = [...tensor.histograms, ...charts].map(() => element("figure"));
  detail.replaceChildren(
    Object.assign(element("h3", tensor.name), { tabIndex: -1 }),
    element("p.hint", facts.join(" · ")),
    ...tensor.alerts.map((alert) => element("p.alert", alert)),
    element(figures.length > 1 ? "div.grid.pairs" : "div.grid.leading", ...figures),
    ...[...tensor.notes, ...lacking].map((note) => element("p.missing", note)),
  );
  await Promise.all([
    ...tensor.histograms.map(([run, histograms], index) =>
      drawHistograms(figures[index], [run, "Histograms"].filter(Boolean).join(": "), histograms, tensor.axis, colour(run === "B" ? "run1" : "run0"))),
    ...charts.map((chart, index) => drawLines(figures[tensor.histograms.length + index], chart)),
  ]);
}

const ADDRESS = "#tensor=";

// Shows the tensor in the page's address, or else the first weight. `open` opens another by its name.
function browse(browser, tensors, total) {
  const [search, count, list, detail] = ["input", ".hint", ".list", ".detail"].map((part) => browser.querySelector(part));
  const words = tensors.map((tensor) => `${tensor.name} ${tensor.kind} ${tensor.layer_type}`.toLowerCase());
  const rows = tensors.map((tensor, index) => {
    const flag = tensor.not_finite_at !== null && element("em", "not finite");
    const row = element("button", element("b", tensor.name), flag, element("span", tensor.kind.replace("_", " ")));
    return Object.assign(row, { tabIndex: -1, onclick: () => visit(index) });
  });
  const visible = () => rows.filter((row) => !row.hidden);
  const indexOf = (name) => tensors.findIndex((tensor) => tensor.name === name);
  let chosen = -1;
  let drawing = Promise.resolve();

  // The list is one stop for the Tab key, and the arrow keys move within it.
  function setStop(stop) {
    list.querySelector('[tabindex="0"]')?.setAttribute("tabindex", "-1");
    stop?.setAttribute("tabindex", "0");
  }

  function show(index) {
    if (index === chosen) return drawing;
    rows[chosen]?.setAttribute("aria-current", "false");
    const row = rows[(chosen = index)];
    row.ariaCurrent = "true";
    if (!row.hidden) setStop(row);
    const top = row.offsetTop - list.scrollTop;
    if (!row.hidden && (top < 0 || top + row.offsetHeight > list.clientHeight)) list.scrollTop = row.offsetTop - list.clientHeight / 2;
    // Plotly fails if a chart is removed while it is being drawn.
    return (drawing = drawing.then(() => index === chosen && drawDetail(detail, tensors[index])));
  }

  // Each tensor that is opened is an entry in the browser's history. So Back returns to where the reader was.
  async function visit(index) {
    const address = ADDRESS + encodeURIComponent(tensors[index].name.toWellFormed());
    history.replaceState({ chosen }, "");
    if (location.hash !== address) history.pushState({ chosen: index }, "", address);
    await show(index);
    if (detail.offsetTop > list.parentElement.offsetTop) detail.scrollIntoView();
  }

  function addressed() {
    const name = new URLSearchParams(location.hash.slice(1).replaceAll("+", "%2B")).get("tensor");
    return indexOf(name);
  }

  function filter() {
    const terms = search.value.toLowerCase().split(/\s+/);
    rows.forEach((row, index) => (row.hidden = !terms.every((term) => words[index].includes(term))));
    const omitted = total > rows.length ? `; ${grouped(total - rows.length)} more are left out to keep the file small` : "";
    count.textContent = `${grouped(visible().length)} of ${grouped(rows.length)}, in execution order${omitted}`;
    setStop(rows[chosen]?.hidden === false ? rows[chosen] : visible()[0]);
  }

  function step(by) {
    const found = visible();
    const next = Math.min(found.indexOf(document.activeElement) + by, found.length - 1);
    (found[next] ?? search).focus();
    if (found[next]) setStop(found[next]);
  }

  search.addEventListener("input", filter);
  onKeys(search, { Enter: () => visible()[0]?.click(), ArrowDown: () => step(1) });
  onKeys(list, { ArrowDown: () => step(1), ArrowUp: () => step(-1) });
  addEventListener("popstate", ({ state }) => {
    const index = addressed() < 0 ? state?.chosen : addressed();
    if (tensors[index]) show(index);
    if (addressed() >= 0 && !state) browser.scrollIntoView();
  });
  list.append(...rows);
  filter();
  const isAddressed = addressed() >= 0;
  const shown = show(isAddressed ? addressed() : Math.max(tensors.findIndex((tensor) => tensor.kind === "weight"), 0));

  async function open(name) {
    if (indexOf(name) < 0) return;
    search.value = "";
    filter();
    const visited = visit(indexOf(name));
    browser.scrollIntoView();
    await visited;
    detail.querySelector("h3").focus({ preventScroll: true });
  }

  return { open, shown, isAddressed };
}
