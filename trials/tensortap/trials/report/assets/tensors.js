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
      axis: tensor.axis,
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
  return plot(area, traces, { xaxis: axis({ title: { text: "value", standoff: 4 } }), yaxis: axis({ title: { text: steps }, tickfont: { size: 10 }, ...ticks }) });
}

async function drawDetail(detail, tensor) {
  detail.querySelectorAll(".plot").forEach((area) => Plotly.purge(area));
  const charts = chartsOf(tensor);
  const facts = [tensor.kind.replace("_", " "), tensor.layer_type, tensor.dtype, tensor.shape?.join(" × ")].filter(Boolean);
  const isScalar = tensor.curves.some(([name]) => name === "value");
  const lacking = !charts.length ? ["Only its shape, or text, was saved."] : isScalar || tensor.histograms.length ? [] : [NO_HISTOGRAM];
  const figures = [...tensor.histograms, ...charts].map(() => element("figure"));
  detail.replaceChildren(
    element("h3", tensor.name),
    element("p.hint", facts.join(" · "), tensor.not_finite_at !== null && element("em", ` · not finite at ${grouped(tensor.not_finite_at)}`)),
    element(figures.length > 1 ? "div.grid.pairs" : "div.grid.leading", ...figures),
    ...[...tensor.notes, ...lacking].map((note) => element("p.missing", note)),
  );
  await Promise.all([
    ...tensor.histograms.map(([run, histograms], index) =>
      drawHistograms(figures[index], [run, "Histograms"].filter(Boolean).join(": "), histograms, tensor.axis, colour(run === "B" ? "run1" : "run0"))),
    ...charts.map((chart, index) => drawLines(figures[tensor.histograms.length + index], chart)),
  ]);
}

// Gives the function that opens a tensor by its name.
function browse(browser, tensors, total) {
  const [search, count, list, detail] = ["input", ".hint", ".list", ".detail"].map((part) => browser.querySelector(part));
  const words = tensors.map((tensor) => `${tensor.name} ${tensor.kind} ${tensor.layer_type}`.toLowerCase());
  const rows = tensors.map((tensor, index) => {
    const flag = tensor.not_finite_at !== null && element("em", "not finite");
    const row = element("button", element("b", tensor.name), flag, element("span", tensor.kind.replace("_", " ")));
    row.onclick = () => choose(index);
    return row;
  });
  let chosen = 0;

  function choose(index) {
    rows[chosen].ariaCurrent = "false";
    rows[(chosen = index)].ariaCurrent = "true";
    return drawDetail(detail, tensors[index]);
  }

  function filter() {
    const terms = search.value.toLowerCase().split(/\s+/);
    rows.forEach((row, index) => (row.hidden = !terms.every((term) => words[index].includes(term))));
    const found = rows.filter((row) => !row.hidden).length;
    const omitted = total > rows.length ? `; ${grouped(total - rows.length)} more are left out to keep the file small` : "";
    count.textContent = `${grouped(found)} of ${grouped(rows.length)}, in execution order${omitted}`;
  }

  search.oninput = filter;
  search.onkeydown = (event) => event.key === "Enter" && rows.find((row) => !row.hidden)?.click();
  list.append(...rows);
  filter();
  return (name, reveal = true) => {
    const index = tensors.findIndex((tensor) => tensor.name === name);
    if (index < 0) return undefined;
    search.value = "";
    filter();
    list.scrollTop = rows[index].offsetTop - list.clientHeight / 2;
    if (reveal) browser.scrollIntoView();
    return choose(index);
  };
}
