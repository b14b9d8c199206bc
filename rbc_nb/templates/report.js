// The overview: its search, filters and order. The rows come in natural order, and `figures` has an entry for each.
const [form, find, chosenClass, grade, least, shown, table] = ["filters", "find", "class", "grade", "least", "shown", "samples"].map(byId);
const NOT_ASSESSED = "not assessed", PLAIN = { ø: "o", ł: "l", đ: "d", ð: "d", ı: "i", ß: "ss", æ: "ae", œ: "oe", ς: "σ" };

// What a search compares: no case, accents, spaces, dashes or apostrophes.
const folded = text => text.normalize("NFKD").toLowerCase().replace(/[\p{M}\p{Cf}\p{Pd}\s_'’]/gu, "").replace(/./gu, letter => PLAIN[letter] ?? letter);

const rows = [...table.tBodies[0].rows];
const samples = JSON.parse(byId("figures").textContent).map(({ lines, ...figures }, place) => ({
  ...figures, place, row: rows[place], name: rows[place].dataset.sample, folded: folded(rows[place].dataset.sample),
  lines: lines.map(([percent, share, interval, grade]) => ({ percent, share, interval, grade })),
}));
const linesOf = sample => chosenClass.value ? [sample.lines[chosenClass.value]] : sample.lines;
const rank = line => /^\d/.test(line.grade) ? parseInt(line.grade) : -1;

// What each column is ordered by. A sample that has no such figure is null, and comes last either way.
const FINDINGS = { "none found": 0, doubtful: 1, present: 2 }, ORDERS = {
  name: sample => sample.place,
  share: sample => linesOf(sample)[0].percent,
  grade: sample => sample.lines.some(line => rank(line) >= 0) ? Math.max(...sample.lines.map(rank)) : null,
  sickle: sample => FINDINGS[sample.sickle] ?? null,
  parasites: sample => FINDINGS[sample.parasites] ?? null,
  diameter: sample => sample.diameter,
  cells: sample => sample.cells,
  pictures: sample => sample.pictures,
};

// The filters and the order are kept in the history, so that they are still there on the way back from a sample.
const fields = [find, chosenClass, grade, least];
let order = history.state?.order ?? { by: "name", sign: 1 };
history.state?.values.forEach((value, place) => fields[place].value = value);

function orderBy(by, sign = by === "name" ? 1 : -1) {
  order = { by, sign };
  update();
}

function matches(sample, wanted) {
  const fits = line => !grade.value || (grade.value === NOT_ASSESSED ? line.grade === NOT_ASSESSED : rank(line) >= parseInt(grade.value));
  const enough = line => least.disabled || !least.value || (line.percent !== null && line.percent >= least.valueAsNumber);
  return sample.folded.includes(wanted) && linesOf(sample).some(line => fits(line) && enough(line));
}

function showClass({ row, lines }) {
  const { percent, share, interval, grade } = lines[chosenClass.value];
  const look = grade.endsWith("*") ? "held" : `g${grade[0]}`;
  const given = /^\d/.test(grade) ? make("b", { className: `grade ${look}` }, grade) : make("small", {}, grade === NOT_ASSESSED ? "grade not assessed" : grade);
  const parts = percent === null ? [NOT_ASSESSED] : [make("b", {}, `${share}%`), " ", given, make("small", {}, `(${interval})`)];
  row.cells[1].replaceChildren(...parts);
  row.cells[1].dataset.label = chosenClass.selectedOptions[0].text;
}

function update() {
  least.disabled = !chosenClass.value;
  if (!chosenClass.value && order.by === "share") order = { by: "name", sign: 1 };
  history.replaceState({ order, values: fields.map(({ value }) => value) }, "", location.href);
  table.classList.toggle("by-class", !!chosenClass.value);
  table.querySelector(".chosen-class button").textContent = chosenClass.selectedOptions[0]?.text;
  for (const head of table.querySelectorAll("[data-order]")) {
    head.ariaSort = head.dataset.order !== order.by ? null : order.sign > 0 ? "ascending" : "descending";
  }
  const wanted = folded(find.value), key = ORDERS[order.by];
  const kept = samples.filter(sample => matches(sample, wanted)).map(sample => ({ sample, key: key(sample) }))
    .sort((a, b) => (a.key === null) - (b.key === null) || order.sign * (a.key - b.key)).map(({ sample }) => sample);
  if (chosenClass.value) kept.forEach(showClass);
  table.tBodies[0].replaceChildren(...kept.map(({ row }) => row));

  const filtered = !!(wanted || grade.value) || kept.length < samples.length, names = new Set(kept.map(({ name }) => name));
  for (const section of document.querySelectorAll(".listed")) {
    const entries = [...section.querySelectorAll("[data-sample]")];
    for (const entry of entries) entry.hidden = filtered && !names.has(entry.dataset.sample);
    section.hidden = entries.every(entry => entry.hidden);
  }
  shown.textContent = !filtered ? "" : kept.length ? `${number(kept.length)} of ${number(samples.length)} shown.` : "No sample matches.";
}

for (const link of table.querySelectorAll("a")) link.href = beside(link.getAttribute("href"));
byId("sandboxed").hidden = !(location.protocol.startsWith("http") && origin === "null");
for (const head of table.querySelectorAll("[data-order]")) {
  head.onclick = () => orderBy(head.dataset.order, head.dataset.order === order.by ? -order.sign : undefined);
}
form.oninput = ({ target }) => target === chosenClass && target.value ? orderBy("share") : update();
form.onreset = () => void setTimeout(update);
form.onsubmit = event => event.preventDefault();
form.hidden = false;
update();
