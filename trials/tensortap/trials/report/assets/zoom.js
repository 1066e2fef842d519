// Zooming along the steps, by mouse, by buttons and by keys. A chart keeps its range however often it is redrawn.

const NARROWEST = 4;

// `whole` is the full range, and `focus` a place that zooming in keeps in view. Gives the view, whose `range` is read
// at each redraw. `rows` is the range of the other axis, where that can be zoomed too.
function zoomable({ area, controls }, whole, redraw, focus = () => undefined) {
  const view = { range: whole, rows: null };
  const width = () => view.range[1] - view.range[0];

  function show(start, span) {
    const size = Math.min(Math.max(span, NARROWEST), whole[1] - whole[0]);
    const first = Math.min(Math.max(start, whole[0]), whole[1] - size);
    view.range = size < whole[1] - whole[0] ? [first, first + size] : whole;
    const hadFocus = controls.contains(document.activeElement);
    buttons.slice(0, -1).forEach((button) => (button.hidden = view.range === whole && !view.rows));
    if (hadFocus && document.activeElement.hidden) area.focus();
    return redraw();
  }

  function scale(factor) {
    const wanted = focus();
    const middle = wanted >= view.range[0] && wanted <= view.range[1] ? wanted : view.range[0] + width() / 2;
    if (factor > 1) view.rows = null;
    return show(middle - (width() * factor) / 2, width() * factor);
  }

  function reset() {
    view.rows = null;
    return show(whole[0], Infinity);
  }

  const pan = (direction) => show(view.range[0] + (direction * width()) / 4, width());
  const actions = [
    ["‹", "Earlier steps", () => pan(-1), ["ArrowLeft"]],
    ["›", "Later steps", () => pan(1), ["ArrowRight"]],
    ["reset", "Reset zoom", reset, ["0", "Escape"]],
    ["−", "Zoom out", () => scale(2), ["-"]],
    ["+", "Zoom in", () => scale(0.5), ["+", "="]],
  ];
  const buttons = actions.map(([sign, name, act, keys]) => {
    const button = element("button", sign);
    Object.assign(button, { ariaLabel: name, title: `${name} (${keys[0].replace("Arrow", "")})`, onclick: act, hidden: sign !== "+" });
    return button;
  });
  controls.prepend(...buttons);
  onKeys(area, Object.fromEntries(actions.flatMap(([, , act, keys]) => keys.map((name) => [name, act]))));

  view.reveal = (place) => (place < view.range[0] || place > view.range[1] ? show(place - width() / 2, width()) : redraw());
  // Plotly's events exist only once it has drawn.
  view.listen = () => {
    area.on("plotly_doubleclick", reset);
    area.on("plotly_relayout", (changed) => {
      const [across, down] = ["xaxis", "yaxis"].map((name) => `${name}.range[0]` in changed && [...area.layout[name].range]);
      if (down) view.rows = down;
      const [start, stop] = across || view.range;
      if (across || down) show(start, stop - start);
    });
  };
  return view;
}
