// Charts of lines. Values that an axis cannot hold are drawn as symbols along its edge.

const SHADES = [
  ["#2563c9", "#1d9a7a", "#8a5cd0", "#c9a11c", "#38a8d8", "#7b8794", "#a1643c", "#6aa329"],
  ["#e07b1a", "#b5442e", "#a1643c", "#d9a514", "#e0938a", "#7b8794"],
];
const BEYOND = "off the scale";
const SYMBOLS = {
  NaN: ["x-thin", "✕"], "+Inf": ["triangle-up", "▲"], "−Inf": ["triangle-down", "▼"], 0: ["circle-open", "○"], [BEYOND]: ["triangle-up-open", "△"],
};

const PASSES = ["#10284f", "#7a3a00"];

// A trend has the colour of the line before it, and a run's first evaluation is a dark shade of the run's.
function decoded(lines) {
  const counts = [0, 0];
  return lines.map((line) => {
    let step = 0;
    const shades = SHADES[line.run];
    const shade = shades[(line.role === "trend" ? counts[line.run] - 1 : counts[line.run]++) % shades.length];
    const steps = line.strides.map((stride) => (step += stride));
    const isDark = line === lines.find((other) => other.role === "passes" && other.run === line.run);
    return { ...line, steps, values: line.values.map(Number), shade: line.role === "limit" ? colour("soft") : isDark ? PASSES[line.run] : shade };
  });
}

// Only where a linear axis would flatten most of the curve.
function suitsLog(sorted) {
  const positive = sorted.filter((value) => value > 0);
  return sorted[0] >= 0 && positive.length > sorted.length / 2 && sorted.at(-1) > 30 * quantile(positive, 0.4);
}

function hoverText(line, index) {
  const label = line.label && `${inert(shortened(line.label, 80))}<br>`;
  return `${label}${number(line.values[index])} at ${grouped(line.steps[index])}`;
}

// Where two runs agree, the first shows as a wider line beneath the second.
function curve(line, isLog, isBeneath) {
  const y = line.values.map((value) => (Number.isFinite(value) && (value > 0 || !isLog) ? value : null));
  const isDotted = line.role === "passes" || (y.length <= 40 && line.role === "plain");
  const isAlone = (index) => (y[index - 1] ?? y[index + 1] ?? null) === null;
  return {
    x: line.steps, y, mode: y.some((value, index) => value !== null && (isDotted || isAlone(index))) ? "lines+markers" : "lines",
    marker: { size: y.map((_, index) => (isDotted || isAlone(index) ? 5 : 0)), opacity: 1, line: { width: 0 } },
    line: {
      color: line.shade, width: line.role === "raw" ? 1 : isBeneath && line.role !== "passes" ? 2.8 : 1.6, simplify: false,
      dash: ["passes", "limit"].includes(line.role) ? "dot" : "solid",
    },
    opacity: line.role === "raw" ? 0.4 : 1, cliponaxis: false,
    hoverinfo: line.role === "trend" ? "skip" : "text", hovertext: y.map((_, index) => hoverText(line, index)),
  };
}

// On the way to a NaN, a few values may be so large that even a log axis would flatten all others. It ends below them.
function ceilingOf(sorted) {
  const usual = quantile(sorted, 0.97);
  return usual > 0 && sorted.at(-1) > 1e6 * usual ? 1e3 * usual : Infinity;
}

function outliers(line, isLog, ceiling) {
  const kindOf = (value) => (!Number.isFinite(value) || (isLog && value === 0) ? number(value) : isLog && value > ceiling ? BEYOND : "");
  const places = [...line.values.keys()].filter((index) => line.role !== "trend" && kindOf(line.values[index]));
  const values = places.map((index) => line.values[index]);
  const shades = values.map((value) => (Number.isFinite(value) ? line.shade : colour("not-finite")));
  const kinds = values.map(kindOf);
  return {
    x: places.map((index) => line.steps[index]), y: values.map((value) => (value <= 0 ? 0.02 : 0.97 - 0.06 * line.run)), yaxis: "y2",
    mode: "markers", marker: { symbol: kinds.map((kind) => SYMBOLS[kind][0]), size: 7, color: shades, line: { width: 1.5, color: shades } },
    hoverinfo: "text", hovertext: places.map((index) => hoverText(line, index)), cliponaxis: false, kinds,
  };
}

function valueAxis(chart, sorted, isLog, ceiling) {
  if (chart.scale === "share") return axis({ range: [-0.03, 1.08], tickformat: ".0%" });
  if (!isLog) return axis({ type: "linear", rangemode: chart.from_zero ? "tozero" : "normal", showticklabels: sorted.length > 0 });
  const [low, high] = [sorted.find((value) => value > 0), Math.min(sorted.at(-1), ceiling)].map(Math.log10);
  const dtick = high - low > 2 ? Math.ceil((high - low) / 6) : high - low > 0.6 ? "D2" : undefined;
  const labels = !dtick || (low > -4 && high < 5) ? { tickformat: ",~g" } : { minexponent: 0 };
  return axis({ type: "log", dtick, minorloglabels: "complete", ...labels, ...(ceiling < Infinity && { range: [low - 0.2, high] }) });
}

function drawLines(figure, chart) {
  const lines = decoded(chart.lines);
  const marks = chart.marks ?? [];
  const sorted = Float64Array.from(lines.flatMap((line) => line.values.filter(Number.isFinite))).sort();
  const steps = [...lines.flatMap((line) => [line.steps[0], line.steps.at(-1)]), ...marks.map((mark) => mark.step), ...(chart.span ?? [])];
  const [first, last] = [Math.min(...steps), Math.max(...steps)];
  const allowsLog = sorted[0] >= 0 && sorted.at(-1) > 0 && chart.scale !== "share";
  let isLog = allowsLog && (chart.scale === "log" || (chart.scale === "auto" && suitsLog(sorted)));
  const ceiling = ceilingOf(sorted);
  const hidden = new Set();
  const control = allowsLog && toggle(isLog, (isOn) => redraw((isLog = isOn)), "log");
  const { area, legend } = frame(figure, chart.title, chart.note, control);
  const symbols = element("span");

  function redraw() {
    const shown = lines.filter((line) => !hidden.has(line.label));
    const apart = shown.map((line) => outliers(line, isLog, ceiling)).filter((trace) => trace.x.length);
    const kinds = new Set(apart.flatMap((trace) => trace.kinds));
    const signs = Object.entries(SYMBOLS).filter(([kind]) => kinds.has(kind));
    symbols.textContent = signs.map(([kind, [, sign]]) => `${sign} ${kind}`).join("\u2003");
    symbols.style.color = colour([...kinds].every((kind) => kind === "0" || kind === BEYOND) ? "soft" : "not-finite");
    const margin = Math.max((last - first) * 0.015, last === first ? 1 : 0);
    const behindFirst = shown.toSorted((a, b) => (b.role === "raw") - (a.role === "raw"));
    return plot(area, [...behindFirst.map((line) => curve(line, isLog, line.run < lines.at(-1).run)), ...apart], {
      xaxis: { ...stepAxis(chart.axis, first, last), range: [first - margin, last + margin] },
      yaxis: valueAxis(chart, sorted, isLog, ceiling),
      yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
      ...markLayers(marks.map((mark) => ({ ...mark, x: mark.step })), first, last, area.clientWidth - 60),
    });
  }

  for (const { label, shade, role } of lines.filter((line) => line.label && line.role !== "trend")) {
    legend.append(toggle(true, (isOn) => redraw(isOn ? hidden.delete(label) : hidden.add(label)), key(shade, role), label));
  }
  legend.append(symbols);
  return redraw();
}
