// Draws the view that explorer.py worked out for the settings. It holds no model of its own.
const SIDES = ["naive", "tiled"];
const EVIDENCE = {
  fitted: "Times are predicted, by a model that was fitted on this card.",
  transferred: "Times are predicted, by a model that was fitted on a related card.",
  unchecked: "Times are predicted, and no measurement of such a call on this card checks them.",
};

// Three significant digits and powers of 1000, as iosim prints them.
const whole = (value) => Math.round(value).toLocaleString("en-US");
const number = (value) => (value >= 99.95 ? whole(value) : value.toPrecision(3));
function scaled(value, units, digits = number) {
  let step = 0;
  for (; value >= 999.5 && step < units.length - 1; step++) value /= 1000;
  return `${digits(value)} ${units[step]}`;
}
const size = (bytes, digits) => scaled(bytes, ["B", "kB", "MB", "GB", "TB", "PB", "EB"], digits);
const duration = (us) => scaled(us, ["µs", "ms", "s"]);
const short = (count) => (count % 2 ** 20 ? (count % 1024 ? whole(count) : `${count / 1024}k`) : `${count / 2 ** 20}M`);

function unpack(side, place) {
  if (!Array.isArray(side)) return {refusal: explorer.texts[side]};
  const [plan, limit, evidence, notes] = side.slice(0, 4).map((text) => explorer.texts[text]);
  const [whys, us, intensity, tflops, l2, hbm, l2Parts, hbmParts, sms, held] = side.slice(4);
  return {place, plan, limit, evidence, notes, whys, us, intensity, tflops, l2, hbm, parts: {l2: l2Parts, hbm: hbmParts}, sms, held};
}

const callKey = ({n, d, heads, mask}) => `${n} ${d} ${heads} ${mask}`;
const memory = () => (settings.m === "sm" ? explorer.cards[settings.gpu].m : settings.m);

// Each side's plans, in the order in which M is offered them: the planner's own, then the fastest.
function plansAt(where) {
  const [naive, tiled] = explorer.views[`${callKey(where)} ${where.gpu}`].map((plans) => plans.map(unpack));
  const [own, ...others] = tiled, fastest = others.filter((plan) => !plan.refusal).sort((a, b) => a.us - b.us);
  return {naive, tiled: where.tile === "best" ? [own, ...fastest] : [tiled[explorer.axes.tile.indexOf(where.tile)]]};
}

// The first of a side's plans that fits in m, or why none can run.
function fitting(name, plans, m) {
  if (plans[0].refusal) return plans[0];
  const {held, plan} = plans.reduce((least, other) => (other.held < least.held ? other : least));
  return plans.find((each) => each.held <= m) ?? {refusal: `${name} needs an M of ${whole(held)} (${plan}).`};
}

function sidesAt(where) {
  const plans = plansAt(where);
  return Object.fromEntries(SIDES.map((name) => [name, fitting(name, plans[name], memory())]));
}

function drawHeadline({naive, tiled}) {
  const reasons = [tiled.refusal, naive.refusal].filter(Boolean), gain = naive.us / tiled.us;
  const refused = reasons.length > 1 ? "Neither can run." : `${tiled.refusal ? "Tiled" : "Naive"} attention cannot run.`;
  const factor = number(Math.max(gain, 1 / gain));
  const change = factor === number(1) ? "as fast as naive" : `${factor}x ${gain > 1 ? "faster" : "slower"}`;
  byId("speedup").textContent = reasons.length ? refused : `Tiled is predicted to be ${change}.`;
  byId("speedup").className = reasons.length ? "refused" : "";
  const why = reasons.map((text) => text[0].toUpperCase() + text.slice(1)).join(" ") || explorer.texts[tiled.whys[naive.place]];
  byId("why").textContent = why.replaceAll("`", "");
  const able = tiled.refusal ? naive : tiled;
  const weaker = Object.keys(EVIDENCE).findLast((kind) => kind === naive.evidence || kind === tiled.evidence);
  const evidence = able.refusal ? "" : `${EVIDENCE[weaker]} ${able.notes}`;
  byId("notes").textContent = `All views: ${explorer.fixed}. ${evidence.replaceAll("`", "")}`;
}

function drawRoom(card) {
  byId("room").textContent = `An SM of ${card.name} holds ${whole(card.m)} elements. ` + (
    memory() > card.m ? "Its kernels cannot use more, so a larger M lowers only the minimum."
    : memory() < card.m ? "A smaller M limits the tiles of each thread block, and times are still those of the real card."
    : "Lower M, and automatic tiles shrink to fit.");
}

function drawHierarchy(sides, card) {
  // The widest flow grows by equal steps for each tenfold of bytes, and the others are to its scale.
  const most = Math.max(1, ...SIDES.flatMap((name) => [sides[name].l2 ?? 0, sides[name].hbm ?? 0]));
  const widest = Math.min(100, Math.max(15, 15 * (Math.log10(most) - 4)));
  for (const name of SIDES) {
    const side = sides[name], sms = byId(`${name}-sms`), lamps = sms.lastElementChild;
    byId(name).querySelector(".time").textContent = side.refusal ? "cannot run" : duration(side.us);
    byId(name).querySelector(".plan").textContent = side.plan ?? "";
    const count = Math.min(card.sms, 400), lit = Math.ceil(((side.sms ?? 0) * count) / card.sms);
    if (lamps.childElementCount !== count) lamps.innerHTML = "<i></i>".repeat(count);
    [...lamps.children].forEach((lamp, place) => lamp.classList.toggle("busy", place < lit));
    sms.querySelector("span").textContent = `${side.sms ?? 0} of ${card.sms} at work`;
    sms.querySelector("small").textContent = side.refusal ? "" : `tiles hold ${whole(side.held)} elements`;
    sms.querySelector("mark").textContent = `limit: ${side.limit ?? ""}`;
    sms.classList.toggle("limit", !side.refusal && !["L2", "HBM"].includes(side.limit));
    for (const level of ["l2", "hbm"]) {
      const link = byId(`${name}-${level}`), flow = link.querySelector(".flow");
      const [scores, kv] = side.parts?.[level] ?? [0, 0];
      link.classList.toggle("idle", !!side.refusal);
      link.classList.toggle("limit", side.limit === level.toUpperCase());
      link.querySelector("b").textContent = side.refusal ? "" : size(side[level]);
      flow.style.width = `${(widest * (side[level] ?? 0)) / most}%`;
      [scores, kv, Math.max(0, 100 - scores - kv)].forEach((share, part) => (flow.children[part].style.flexGrow = share));
    }
  }
  byId("l2-size").textContent = size(card.l2_bytes);
  byId("hbm-size").textContent = `${size(card.hbm_bytes)} at ${size(card.gb_per_s * 1e9)}/s`;
}

// A chart with two logarithmic axes, each of a title, its limits, and its ticks with their names.
// It is drawn at its size on the screen, so that its words do not shrink on a phone.
function chart(id, xAxis, yAxis) {
  const svg = byId(id), {width, height} = svg.getBoundingClientRect();
  const [left, right, top, bottom] = [56, width - 12, 28, height - 40];
  const scale = ([low, high], from, to) => (value) =>
    from + (to - from) * Math.min(1, Math.max(0, Math.log(value / low) / Math.log(high / low)));
  const x = scale(xAxis.limits, left, right), y = scale(yAxis.limits, bottom, top);
  function add(tag, attributes, text = "") {
    const element = svg.appendChild(document.createElementNS(svg.namespaceURI, tag));
    for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
    element.textContent = text;
  }
  const shape = (tag) => (kind, points) => add(tag, {class: kind, points: points.map(([a, b]) => `${x(a)},${y(b)}`).join(" ")});
  const line = shape("polyline"), text = (words, a, b, anchor) => add("text", {x: a, y: b, "text-anchor": anchor}, words);
  svg.replaceChildren();
  for (const tick of xAxis.ticks) {
    line("grid", yAxis.limits.map((end) => [tick, end]));
    text(xAxis.name(tick), x(tick), bottom + 16, "middle");
  }
  for (const tick of yAxis.ticks) {
    line("grid", xAxis.limits.map((end) => [end, tick]));
    text(yAxis.name(tick), left - 6, y(tick) + 4, "end");
  }
  text(xAxis.title, (left + right) / 2, height - 5, "middle");
  text(yAxis.title, 0, 13, "start");
  // Naive's mark is a square and the larger, so that both show where they meet.
  const mark = (name, a, b) => name === "naive"
    ? add("rect", {class: "mark naive", x: x(a) - 7.5, y: y(b) - 7.5, width: 15, height: 15})
    : add("circle", {class: "mark tiled", cx: x(a), cy: y(b), r: 7});
  return {line, area: shape("polygon"), mark, text: (words, a, b, anchor) => text(words, x(a), y(b) - 7, anchor)};
}

function powersOfTen(low, high, most) {
  const [first, last] = [Math.ceil(Math.log10(low)), Math.floor(Math.log10(high))];
  const every = Math.ceil((last - first + 1) / most);
  return Array.from({length: Math.floor((last - first) / every) + 1}, (_, place) => 10 ** (first + place * every));
}

function drawRoofline(sides, card) {
  const overN = explorer.axes.n.map((n) => sidesAt({...settings, n}));
  const able = (name) => overN.map((each) => each[name]).filter((side) => !side.refusal);
  // The axes stay put, unless a point of a trail would fall off them.
  const all = SIDES.flatMap(able), intensities = all.map((side) => side.intensity);
  const [left, right] = [Math.min(6, ...intensities) / 1.5, Math.max(6e4, ...intensities) * 1.5];
  const low = Math.min(0.6, ...all.map((side) => side.tflops)) / 1.5, high = 3.2 * Math.max(...Object.values(explorer.cards).map((c) => c.tflops));
  const plain = (tick) => tick.toLocaleString("en-US");
  const plot = chart(
    "roofline",
    {title: "FLOP for each byte through HBM", limits: [left, right], ticks: powersOfTen(left, right / 2, 4), name: plain},
    {title: "Useful TFLOP/s", limits: [low, high], ticks: powersOfTen(low, high, 6), name: plain},
  );
  const ridge = (1e3 * card.tflops) / card.gb_per_s;
  const roof = [[left, (left * card.tflops) / ridge], [ridge, card.tflops], [right, card.tflops]];
  plot.area("beyond", [...roof, [right, high], [left, high]]);
  plot.line("edge", roof);
  plot.text(`peak ${number(card.tflops)}`, right / 1.3, card.tflops, "end");
  plot.text("HBM", ridge / 3.5, card.tflops / 3, "end");
  for (const name of SIDES) plot.line(`trail ${name}`, able(name).map((side) => [side.intensity, side.tflops]));
  for (const name of SIDES) {
    const {refusal, intensity, tflops} = sides[name];
    if (!refusal) plot.mark(name, intensity, tflops);
    byId(`${name}-rate`).textContent = refusal ? `${name} cannot run` : `${name}: ${number(tflops)} TFLOP/s at ${number(intensity)} FLOP/byte`;
  }
}

// A side's bytes over M: level while one plan is chosen, with a step where another comes to fit.
function stepsOverM(name, plans, end) {
  const starts = plans[0].refusal ? [] : plans.map((plan) => plan.held).filter((held) => held <= end).sort((a, b) => a - b);
  return starts.flatMap((start, place) => [start, starts[place + 1] ?? end].map((m) => [m, fitting(name, plans, start).l2]));
}

function drawBound(sides) {
  const {memories} = explorer, plans = plansAt(settings), minimums = explorer.minimums[callKey(settings)];
  const m = memory(), least = minimums[memories.indexOf(m)];
  const [left, right] = [memories[0], memories.at(-1)], low = minimums.at(-1) / 10;
  const steps = Object.fromEntries(SIDES.map((name) => [name, stepsOverM(name, plans[name], right)]));
  const high = 3 * Math.max(minimums[0], ...Object.values(steps).flat().map(([, bytes]) => bytes));
  const plot = chart(
    "bound",
    {title: "Fast memory M (elements)", limits: [left / 1.2, right * 1.2], ticks: [13, 16, 19, 22].map((power) => 2 ** power), name: short},
    {title: "Bytes between L2 and the SMs", limits: [low, high], ticks: powersOfTen(low, high, 6), name: (bytes) => size(bytes, whole)},
  );
  const curve = memories.map((each, place) => [each, minimums[place]]);
  plot.area("beyond", [...curve, [right, low], [left, low]]);
  plot.line("edge", curve);
  plot.text("impossible", left * 1.3, low, "start");
  plot.line("here", [[m, least], [m, high]]);
  byId("least").textContent = `no schedule moves less than ${size(least)}`;
  for (const name of SIDES) {
    const {refusal, l2} = sides[name];
    plot.line(`level-line ${name}`, steps[name]);
    if (!refusal) plot.mark(name, m, l2);
    byId(`${name}-distance`).textContent = refusal ? `${name} cannot run` : `${name}: ${number(l2 / least)}x the minimum`;
  }
}

function drawExplorer() {
  const sides = sidesAt(settings), card = explorer.cards[settings.gpu];
  drawRoofline(sides, card);
  drawBound(sides);
  drawHeadline(sides);
  drawRoom(card);
  drawHierarchy(sides, card);
}

function settingInWords(name, value) {
  if (name === "gpu") return explorer.cards[value].name;
  if (name === "mask") return value === "window" ? `window of ${whole(explorer.window)}` : value;
  if (name === "tile") return value === "best" ? "automatic" : `${value} queries`;
  if (name === "m") return value === "sm" ? `${short(explorer.cards[settings.gpu].m)} (SM)` : short(value);
  return whole(value);
}

const {n, d, heads, mask, gpu, tile, m} = explorer.start;
connect((name) => explorer.axes[name], {n, d, heads, mask, gpu, tile, m}, settingInWords, drawExplorer);
addEventListener("resize", drawExplorer);
