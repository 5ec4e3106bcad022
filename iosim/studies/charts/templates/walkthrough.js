// Replays the steps that walkthrough.py recorded from the simulator.
const TOKENS = walkthrough.inputs.Q.length, WIDTH = walkthrough.inputs.Q[0].length, STEP_MS = 1400;
// Each matrix's place on the board, its rows and columns, and its title. K and V lie on their sides.
const MATRICES = {
  K: ["k", TOKENS, WIDTH, "K"], V: ["v", TOKENS, WIDTH, "V"], Q: ["q", TOKENS, WIDTH, "Q"],
  S: ["s", TOKENS, TOKENS, "scores"], "row max": ["max", TOKENS, 1, "max"], "row sum": ["sum", TOKENS, 1, "sum"],
  O: ["o", TOKENS, WIDTH, "O"],
};
const cells = {};
for (const [name, [area, rows, columns, title]] of Object.entries(MATRICES)) {
  const [heading, matrix] = ["b", "div"].map((tag) => byId("board").appendChild(document.createElement(tag)));
  heading.textContent = title;
  heading.className = `title-${area}`;
  heading.style.gridArea = `title-${area}`;
  matrix.className = `matrix matrix-${area}`;
  matrix.style.cssText = `grid-area: ${area}; --columns: ${columns}`;
  cells[name] = Array.from({length: rows}, () => Array.from({length: columns}, () => matrix.appendChild(document.createElement("i"))));
}
cells.P = cells.scores = cells.S;

const runOf = (order) => walkthrough.runs[`${order} ${settings.rows} ${settings.hide}`];
const transfers = (step) => step.loaded + step.stored;

function paint(name, [top, left, rows], state) {
  rows.forEach((row, down) => row.forEach((value, across) => {
    const cell = cells[name][top + down][left + across];
    cell.className = `cell ${state}${name === "P" ? " weight" : ""}`;
    if (value !== "" || state === "fast") cell.textContent = value;
  }));
}

function drawStep() {
  const steps = runOf(settings.order), step = steps[settings.step];
  for (const cell of Object.values(cells).flat(2)) [cell.className, cell.textContent] = ["cell gone", ""];
  for (const [name, rows] of Object.entries(walkthrough.inputs)) paint(name, [0, 0, rows], "slow");
  for (const {tiles, stores} of steps.slice(0, settings.step + 1)) {
    if (tiles.scores) paint("scores", tiles.scores, "gone");
    for (const name of stores) paint(name, tiles[name], "slow");
  }
  // Where S and P share a place, the one that has values shows.
  const isBlank = (name) => step.tiles[name][2][0][0] === "";
  const held = Object.keys(step.tiles).sort((a, b) => isBlank(b) - isBlank(a) || (a === "P") - (b === "P"));
  for (const name of held) paint(name, step.tiles[name], "fast");
  byId("board").className = settings.order;
  byId("board").querySelector(".title-s").textContent = settings.order === "naive" ? "scores S, then their softmax P" : "scores";
  byId("told").textContent = step.text;
  byId("transfers").textContent = transfers(step);
  byId("moved").textContent = `${step.loaded} loaded, ${step.stored} stored`;
  byId("held").textContent = step.held;
  byId("held-what").textContent = step.tiles.S && step.tiles.P ? "elements: S, and P drawn over it" : "elements";
  const totals = Object.fromEntries(SIDES.map((name) => [name, transfers(runOf(name).at(-1))]));
  for (const name of SIDES) {
    const [words, bar] = byId(`${name}-total`).children;
    words.textContent = `${name}: ${totals[name]} transfers in all`;
    bar.style.width = `${(100 * totals[name]) / Math.max(...Object.values(totals))}%`;
    bar.firstChild.style.width = name === settings.order ? `${(100 * transfers(step)) / totals[name]}%` : 0;
  }
}

const WALK_CHOICES = {order: ["tiled", "naive"], rows: [4, 2], hide: ["none", "causal"]};
const lastStep = () => runOf(settings.order).length - 1;
const walk = connect(
  (name) => WALK_CHOICES[name] ?? [...runOf(settings.order).keys()],
  {order: "tiled", rows: 4, hide: "none", step: 0},
  (name, value) => ({rows: `${value} × ${value}`, step: `${value} of ${lastStep()}`})[name] ?? value,
  drawStep,
);

let player;
function play(isOn) {
  clearInterval(player);
  player = isOn && setInterval(() => (settings.step < lastStep() ? walk({step: settings.step + 1}) : play(false)), STEP_MS);
  byId("play").textContent = isOn ? "Pause" : "Play";
}
byId("play").addEventListener("click", () => {
  if (!player) walk({step: settings.step < lastStep() ? settings.step + 1 : 0});
  play(!player);
});
for (const [id, by] of [["back", -1], ["next", 1]]) {
  byId(id).addEventListener("click", () => {
    play(false);
    walk({step: Math.min(lastStep(), Math.max(0, settings.step + by))});
  });
}
for (const name of Object.keys(WALK_CHOICES)) byId(name).addEventListener("input", () => walk({step: 0}));
byId("step").addEventListener("input", () => play(false));
