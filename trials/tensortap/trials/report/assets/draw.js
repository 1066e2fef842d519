// What all figures share. The scripts in this folder are joined into one module.

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

// Strings become text nodes. Nothing in these scripts parses HTML.
function element(tag, ...children) {
  const [name, ...classes] = tag.split(".");
  const node = document.createElement(name);
  node.classList.add(...classes);
  node.append(...children.filter(Boolean));
  return node;
}

// Plotly reads tags, entities and %{templates} in its labels, so every text from a trial passes through this.
const inert = (text) => text.replace(/[&<>%$]/g, (character) => `&#${character.charCodeAt(0)};`);

const shortened = (text, most) => (text.length <= most ? text : `…${text.slice(1 - most)}`);
const grouped = (count) => count.toLocaleString("en-US");

function number(value, digits = 6) {
  if (!Number.isFinite(value)) return Number.isNaN(value) ? "NaN" : value > 0 ? "+Inf" : "−Inf";
  const rounded = Number(value.toPrecision(digits));
  const size = Math.abs(rounded);
  return size && (size < 1e-3 || size >= 1e6) ? rounded.toExponential().replace("+", "") : String(rounded);
}

const quantile = (sorted, share) => sorted[Math.round(share * (sorted.length - 1))];

function axis(settings) {
  const style = { gridcolor: "#eef0f4", linecolor: colour("rule"), zeroline: false, automargin: true };
  return { ...style, exponentformat: "e", separatethousands: true, ...settings };
}

function stepAxis(title, first, last) {
  const whole = last - first < 8 ? { dtick: 1 } : {};
  return axis({ title: { text: inert(title), standoff: 4 }, tickformat: ",d", tickangle: 0, showline: true, ...whole });
}

// A dotted line for each mark, at its `x`. Marks that lie close together share a label, whose hover text names them all.
function markLayers(marks, first, last) {
  const shapes = marks.map(({ x, tone }) => ({
    type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, line: { color: colour(tone), width: 1.2, dash: "dot" },
  }));
  const groups = [];
  for (const mark of [...marks].sort((a, b) => a.step - b.step)) {
    const group = groups.at(-1);
    if (group && mark.x - group[0].x <= (last - first) * 0.55) group.push(mark);
    else groups.push([mark]);
  }
  const annotations = groups.map((group, index) => {
    const [{ x, label, tone }] = group;
    const isLate = x - first > (last - first) * 0.55;
    const isCrowded = index === 0 && groups.length > 1 && x - first > (last - first) * 0.25;
    return {
      x, yref: "paper", y: 1, yanchor: "bottom", xanchor: isLate || isCrowded ? "right" : "left", showarrow: false,
      text: inert(shortened(label, 32)) + (group.length > 1 ? `, and ${group.length - 1} more` : ""),
      hovertext: group.map((mark) => `${inert(mark.label)}, at ${grouped(mark.step)}`).join("<br>"),
      font: { color: colour(tone), size: 11 },
    };
  });
  return { shapes, annotations };
}

function plot(area, traces, layout) {
  const style = {
    margin: { l: 8, r: 10, t: 20, b: 8 }, showlegend: false, paper_bgcolor: "rgba(0,0,0,0)", plot_bgcolor: "rgba(0,0,0,0)",
    font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: colour("soft") },
    hovermode: "closest", hoverlabel: { bgcolor: "#fff", font: { color: colour("ink") }, align: "left" },
  };
  const config = { displayModeBar: false, responsive: true, showTips: false, showAxisRangeEntryBoxes: false };
  return Plotly.react(area, traces, { ...style, ...layout }, config);
}

// Fills a figure with its caption, and gives the parts that are drawn into.
function frame(figure, title, note, control) {
  const area = element("div.plot");
  const legend = element("div.legend");
  figure.replaceChildren(element("figcaption", element("span", title), control), ...(note ? [element("p.hint", note)] : []), area, legend);
  return { area, legend };
}

function key(shade, style = "plain") {
  const swatch = element(`i.${style}`);
  swatch.style.color = shade;
  return swatch;
}

function toggle(isOn, changed, ...content) {
  const button = element("button", ...content);
  button.ariaPressed = String(isOn);
  button.onclick = () => {
    button.ariaPressed = String((isOn = !isOn));
    changed(isOn);
  };
  return button;
}
