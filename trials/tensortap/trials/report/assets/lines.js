// Charts of lines. Values that an axis cannot hold are drawn as symbols along its edge.

const SHADES = [
  ["#2563c9", "#1d9a7a", "#8a5cd0", "#c9a11c", "#38a8d8", "#7b8794", "#a1643c", "#6aa329"],
  ["#e07b1a", "#b5442e", "#a1643c", "#d9a514", "#e0938a", "#7b8794"],
];
const BEYOND = "off the scale";
const SYMBOLS = {
  NaN: ["x-thin", "✕"], "+Inf": ["triangle-up", "▲"], "−Inf": ["triangle-down", "▼"], 0: ["circle-open", "○"], [BEYOND]: ["triangle-up-open", "△"],
};

const PASSES = ["#0f8a6a", "#a3238e"];
const COLOURED_RANKS = 10;

const darker = (shade) => `#${shade.slice(1).replace(/../g, (part) => Math.round(parseInt(part, 16) * 0.55).toString(16).padStart(2, "0"))}`;

// A trend is a dark shade of the line before it. A line's `entry` in the legend may be shared with others.
function decoded(lines) {
  const counts = [0, 0];
  return lines.map((line) => {
    let step = 0;
    const shades = SHADES[line.run];
    const own = shades[(line.role === "trend" ? counts[line.run] - 1 : counts[line.run]++) % shades.length];
    const isFirstPass = line === lines.find((other) => other.role === "passes" && other.run === line.run);
    const byRole = { limit: colour("soft"), trend: lines.some((other) => other.run !== line.run) ? own : darker(own), passes: isFirstPass && PASSES[line.run] };
    const isOther = line.rank === COLOURED_RANKS;
    return {
      ...line, steps: line.strides.map((stride) => (step += stride)), values: line.values.map(Number), isOther,
      shade: line.rank === null ? byRole[line.role] || own : colour(`rank${line.rank}`), entry: isOther ? "the others" : line.label,
    };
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

// Where two runs agree, the first shows as a wider line beneath the second. Several noisy lines are drawn fainter.
function curve(line, isLog, isBeneath, isSoleRaw) {
  const y = line.values.map((value) => (Number.isFinite(value) && (value > 0 || !isLog) ? value : null));
  const isDotted = line.role === "passes" || (y.length <= 40 && line.role === "plain" && !line.isOther);
  const isAlone = (index) => (y[index - 1] ?? y[index + 1] ?? null) === null;
  return {
    x: line.steps, y, mode: y.some((value, index) => value !== null && (isDotted || isAlone(index))) ? "lines+markers" : "lines",
    marker: { size: y.map((_, index) => (isDotted || isAlone(index) ? 5 : 0)), opacity: 1, line: { width: 0 } },
    line: {
      color: line.shade, width: line.role === "raw" || line.isOther ? 1.1 : isBeneath && line.role !== "passes" ? 2.8 : 1.6, simplify: false,
      dash: ["passes", "limit"].includes(line.role) ? "dot" : "solid",
    },
    opacity: line.role !== "raw" ? 1 : isSoleRaw ? 0.85 : 0.5, cliponaxis: false,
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

// The axis spans the values that are in view, so it follows a zoom and a hidden line.
function valueAxis(chart, sorted, isLog, ceiling) {
  if (chart.scale === "share") return axis({ range: [-0.03, 1.08], tickformat: ".0%", fixedrange: true });
  const placed = isLog ? sorted.filter((value) => value > 0).map((value) => Math.log10(Math.min(value, ceiling))) : sorted;
  const [least, high] = placed.length ? [placed[0], placed.at(-1)] : [0, 1];
  const low = chart.from_zero && !isLog ? Math.min(least, 0) : least;
  const room = 0.06 * (high - low) || (isLog ? 0.3 : 0.1 * Math.abs(high) || 1);
  const range = [low - room, high + (isLog && sorted.at(-1) > ceiling ? 0 : room)];
  if (!isLog) return axis({ type: "linear", range, fixedrange: true, showticklabels: placed.length > 0 });
  const dtick = high - low > 2 ? Math.ceil((high - low) / 6) : high - low > 0.6 ? "D2" : undefined;
  const labels = !dtick || (low > -4 && high < 5) ? { tickformat: ",~g" } : { minexponent: 0 };
  return axis({ type: "log", range, fixedrange: true, dtick, minorloglabels: "complete", ...labels });
}

// The finite values in a range of steps. A line with few points there adds those that it runs on to.
function valuesIn(lines, [start, stop]) {
  const found = lines.flatMap(({ steps, values }) => {
    const inside = values.filter((_, index) => steps[index] >= start && steps[index] <= stop);
    return inside.length > 8 ? inside : values.filter((_, index) => (steps[index + 1] ?? steps[index]) >= start && (steps[index - 1] ?? steps[index]) <= stop);
  });
  return Float64Array.from(found.filter(Number.isFinite)).sort();
}

// Two runs that were saved at different steps would seem to part between them. So a line joins only the steps that
// both have, and the others are `loose`: dots on their own.
function align(lines) {
  const plain = lines.filter((line) => line.role === "plain" || line.role === "raw");
  for (const line of plain.filter((one) => !one.is_thinned)) {
    const other = plain.find((one) => one.run !== line.run && one.label.slice(1) === line.label.slice(1));
    const isBeside = (step) => step >= other.steps[0] && step <= other.steps.at(-1);
    const shared = new Set(other?.steps);
    if (other) line.loose = line.steps.map((step) => isBeside(step) && (other.is_thinned || !shared.has(step)));
  }
}

function tracesOf(line, isLog, isBeneath, isSoleRaw) {
  const part = (isLoose) => {
    const kept = (_, index) => Boolean(line.loose?.[index]) === isLoose;
    return curve({ ...line, steps: line.steps.filter(kept), values: line.values.filter(kept) }, isLog, isBeneath, isSoleRaw);
  };
  const dots = { mode: "markers", opacity: 1, marker: { size: 4, symbol: "circle-open", color: line.shade } };
  return [part(false), ...(line.loose?.includes(true) ? [{ ...part(true), ...dots }] : [])];
}

async function drawLines(figure, chart) {
  const lines = decoded(chart.lines);
  if (chart.aligned) align(lines);
  const marks = chart.marks ?? [];
  const steps = [...lines.flatMap((line) => [line.steps[0], line.steps.at(-1)]), ...marks.map((mark) => mark.step), ...(chart.span ?? [])];
  const [first, last] = [Math.min(...steps), Math.max(...steps)];
  const margin = Math.max((last - first) * 0.015, last === first ? 1 : 0);
  const sorted = valuesIn(lines, [first, last]);
  const allowsLog = sorted[0] >= 0 && sorted.at(-1) > 0 && chart.scale !== "share";
  let isLog = allowsLog && (chart.scale === "log" || (chart.scale === "auto" && suitsLog(sorted)));
  const ceiling = ceilingOf(sorted);
  const hidden = new Set();
  const parts = frame(figure, chart.title, chart.note);
  const { area, legend, controls } = parts;
  const symbols = element("span");
  const view = zoomable(parts, [first - margin, last + margin], redraw, () => marks.find((mark) => mark.step > first)?.step);

  function redraw() {
    const shown = lines.filter((line) => !hidden.has(line.entry));
    const apart = shown.map((line) => outliers(line, isLog, ceiling)).filter((trace) => trace.x.length);
    const kinds = new Set(apart.flatMap((trace) => trace.kinds));
    const signs = Object.entries(SYMBOLS).filter(([kind]) => kinds.has(kind));
    symbols.textContent = signs.map(([kind, [, sign]]) => `${sign} ${kind}`).join("\u2003");
    symbols.style.color = colour([...kinds].every((kind) => kind === "0" || kind === BEYOND) ? "soft" : "not-finite");
    const isSoleRaw = lines.filter((line) => line.role === "raw").length === 1;
    const behindFirst = shown.toSorted((a, b) => (b.role === "raw") - (a.role === "raw") || b.rank - a.rank);
    return plot(area, [...behindFirst.flatMap((line) => tracesOf(line, isLog, line.run < lines.at(-1).run, isSoleRaw)), ...apart], {
      xaxis: { ...stepAxis(chart.axis, ...view.range), range: [...view.range] },
      yaxis: valueAxis(chart, valuesIn(shown, view.range), isLog, ceiling),
      yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
      ...markLayers(marks.map((mark) => ({ ...mark, x: mark.step })), ...view.range, area.clientWidth - 60, "between"),
    });
  }

  focusable(area, `${chart.title}, a chart. Plus and minus zoom, the arrow keys move, and 0 resets.`);
  if (allowsLog) controls.append(toggle(isLog, (isOn) => redraw((isLog = isOn)), "log"));
  for (const { entry, shade, role } of new Map(lines.filter((line) => line.entry).map((line) => [line.entry, line])).values()) {
    legend.append(toggle(true, (isOn) => redraw(isOn ? hidden.delete(entry) : hidden.add(entry)), key(shade, role), entry));
  }
  if (lines.some((line) => line.loose?.includes(true))) legend.append(element("span", "◦ saved in one run only"));
  legend.append(symbols);
  await redraw();
  view.listen();
}
