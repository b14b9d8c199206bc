// The review widget. It shows what the kernel's ReviewSession answers, and nothing as changed before that has been saved.
const COLUMNS = 8, PAGE = 4 * COLUMNS, CORRECTED = -1;
const FILM_KEYS = { parasite: "m", other_inclusion: "v", no_inclusion: "z", white_cell: "b", nucleated_red_cell: "n", platelet: "c" };
const LAYOUT = `
<header>
  <select class="samples" aria-label="Sample"></select>
  <span class="status" role="status" tabindex="-1"></span>
  <button data-do="undo" disabled>Undo <kbd>U</kbd></button>
</header>
<p class="problem notice" hidden></p>
<div class="vanished notice" hidden>
  <details><summary></summary><div></div></details>
  <button data-do="restore">Put them back</button><button data-do="dismiss">Let them go</button>
</div>
<details class="unused notice" hidden><summary></summary><div></div></details>
<div class="tabs" role="tablist" aria-label="Gallery"></div>
<div class="sides">
  <section class="cells">
    <nav><span class="range quiet"></span>
      <button data-do="earlier" aria-label="Previous page">‹</button><button data-do="later" aria-label="Next page">›</button></nav>
    <div class="gallery" role="listbox" aria-label="Cells" tabindex="0" style="--columns: ${COLUMNS}"></div>
  </section>
  <section>
    <nav><button data-do="previous" aria-label="Previous picture">‹</button><select class="pictures" aria-label="Picture"></select>
      <button data-do="next" aria-label="Next picture">›</button><button data-do="out" aria-label="Zoom out">−</button>
      <button data-do="in" aria-label="Zoom in">+</button><button data-do="fit">Fit</button>
      <button data-do="bare" aria-pressed="false">Hide outlines <kbd>H</kbd></button>
      <button data-do="wide" aria-pressed="false">Full width <kbd>F</kbd></button></nav>
    <svg role="img" aria-label="The picture with its cells outlined"></svg>
    <img class="close-up" alt="A close-up of the chosen cell" hidden>
  </section>
</div>
<p class="caption"></p>
<div class="labels" role="group" aria-label="Name the chosen cell"></div>
<div class="findings" role="group" aria-label="The sample's shares and grades"><p></p><dl></dl></div>
<p class="quiet"><span class="keys-off">Click a cell to use the keys.</span>
  <span class="keys-on">Arrow keys move, and Esc gives the keys back to the notebook.</span>
  Drag the picture, and zoom with Ctrl + wheel. Double-click on bare glass to add a cell that is no red cell.</p>
<p class="refusal" role="alert" hidden></p>`;

const isCorrected = cell => (cell.given ?? cell.inclusion?.given ?? null) !== null;
const swatch = ([, colour, tag]) => make("span", { className: "swatch", style: `border-color: ${colour}` }, tag);

// A picture with its outlines, in which a click chooses a cell.
class Field extends Zoomable {
  constructor(svg, choose, add) {
    super(svg, ({ dataset: { cell } }) => cell && choose(Number(cell)));
    svg.ondblclick = event => document.elementFromPoint(event.clientX, event.clientY).matches("image") && add(this.under(event));
    new ResizeObserver(() => this.refit()).observe(svg);
  }

  load(data) {
    const { x, y, zoom } = this.data?.picture === data.picture ? this.view : { x: 0, y: 0, zoom: 1 };
    this.data = data;
    this.drawn = new Map(data.cells.map(({ id }, place) => {
      const outline = data.outlines[place], around = box(outline);
      const rim = draw("polygon", { points: outline.join(" "), "data-cell": id });
      return [id, { around, rim, label: draw("text", around.top) }];
    }));
    const each = part => [...this.drawn.values()].map(cell => cell[part]), shifted = { transform: "translate(.5 .5)" };
    this.square = draw("g", shifted);
    this.svg.replaceChildren(drawPicture(data.url, data), draw("g", shifted, ...each("rim"), ...each("label")), this.square);
    this.look(x, y, zoom);
  }

  // At zoom 1 the whole picture fits.
  look(x, y, zoom) {
    const { width, height } = this.data, shape = this.svg.clientWidth / this.svg.clientHeight || 4 / 3;
    const across = Math.max(width, height * shape) / zoom;
    this.frame(this.data, { x, y, zoom, across, down: across / shape });
    this.svg.style.fontSize = `${14 * across / (this.svg.clientWidth || 600)}px`;
  }

  refit() {
    if (this.view) this.look(this.view.x, this.view.y, this.view.zoom);
  }

  zoomFor(cellPixels) {
    return Math.max(1, this.view.across * this.view.zoom / (this.svg.clientWidth || 600) * cellPixels / (this.data.diameter || 50));
  }

  mostZoom() {
    return this.zoomFor(400);
  }

  visit(id) {
    const { x, y } = this.drawn.get(id).around;
    this.look(x, y, this.zoomFor(72));
  }

  // Only the cells that have changed are drawn again.
  paint(cells, { marks, removed, film }, describe, chosen) {
    for (const [id, drawn] of this.drawn) {
      const cell = cells.get(id), kind = cell.given ?? cell.called, state = `${cell.given} ${cell.inclusion?.given} ${id === chosen}`;
      if (drawn.state === state) continue;
      const counted = kind > removed || (cell.status === "counted" && kind < removed);
      const infected = "parasite" in film && kind < removed && (cell.inclusion.given ?? cell.inclusion.called) === film.parasite;
      const [, stroke, tag] = counted || cell.given !== null ? marks[kind] : ["", "#777777", ""];
      drawn.state = state;
      drawn.rim.setAttribute("stroke", infected ? marks[film.parasite][1] : stroke);
      drawn.rim.style.display = cell.status === "added" && cell.given === null && id !== chosen ? "none" : "";
      drawn.rim.setAttribute("class", `${!counted ? "uncounted" : tag || infected ? "tagged" : ""} ${id === chosen ? "lit" : ""}`);
      drawn.rim.replaceChildren(draw("title", {}, describe(cell)));
      drawn.label.textContent = [tag, infected && marks[film.parasite][2]].filter(Boolean).join(" ") + (isCorrected(cell) ? "✓" : "");
    }
    this.square.replaceChildren(this.drawn.has(chosen) ? drawChosen(this.drawn.get(chosen).around, this.data.diameter) : "");
  }
}

class Review extends Widget {
  constructor(model, root) {
    super(model, root, LAYOUT);
    Object.assign(this, { chosen: null, order: [], page: 0, inGallery: true, toVisit: null });
    Object.assign(this, { cells: new Map(), tiles: new Map(), closeUps: new Map() });
    this.field = new Field(this.part("svg"), id => this.act(() => this.choose(id, false)), point => this.act(() => this.addSpot(point)));
    this.act(() => this.start());
  }

  // What a key need not wait for: the picture follows the chosen cell, and all that is shown follows the folder.
  async catchUp() {
    this.stale = true;
    if (this.catchingUp || !this.marks) return;
    this.catchingUp = true;
    while (this.stale && !this.waiting) {
      this.stale = false;
      this.problem = await this.follow().then(() => this.waiting || this.refresh()).then(() => "", error => error.message);
      this.paint();
    }
    this.catchingUp = false;
    requestAnimationFrame(() => this.root.ariaBusy = Boolean(this.waiting || this.catchingUp));
  }

  async follow() {
    const id = this.toVisit;
    if (id === null) return;
    const { picture } = this.cells.get(id), data = this.field.drawn?.has(id) ? null : await this.ask("field", picture);
    if (id !== this.toVisit) return;
    if (data) this.load(data);
    this.toVisit = null;
    this.field.visit(id);
    this.paint();
  }

  async refresh() {
    const ids = [...this.tiles.keys(), ...this.field.drawn?.keys() ?? []];
    const { given, included, findings } = await this.ask("refresh", ids, this.cells.get(this.chosen)?.picture ?? this.field.data?.picture ?? 0);
    ids.forEach((id, place) => {
      const cell = this.cells.get(id);
      cell.given = given[place];
      if (cell.inclusion) cell.inclusion.given = included[place];
    });
    this.findings = findings;
  }

  // ---- Buttons and keys

  async start() {
    Object.assign(this, await this.ask("setup"));
    const samples = [...new Set(this.pictures.map(([, sample]) => sample))].sort(naturally);
    const [bySample, byPicture] = [this.part(".samples"), this.part(".pictures")];
    bySample.append(new Option(`All samples (${number(samples.length)})`), ...samples.map(sample => new Option(sample)));
    bySample.onchange = () => this.act(() => this.openSample(samples[bySample.selectedIndex - 1] ?? null));
    byPicture.onchange = ({ target: { value } }) => this.act(() => this.browse(Number(value)));
    this.addLabels();
    this.addControls();
    this.takeKeys();
    this.kind = Math.max(0, this.tally.counts.findIndex((count, kind) => count && kind < this.removed && this.marks[kind][2]));
    await this.openSample(null);
  }

  addLabels() {
    const keys = { ...CLASS_KEYS, [this.removed]: "x" };
    for (const [name, kind] of Object.entries(this.film)) keys[kind] = FILM_KEYS[name];
    const labels = [
      ...this.marks.map((mark, kind) => [keys[kind], [swatch(mark), mark[0]], () => kind, kind]),
      ["Enter", ["confirm"], call => call.given ?? call.called],
      ["Backspace", ["model's name"], () => null],
    ];
    for (const [key, text, kindOf, kind] of labels) this.addLabel(key, text, event => this.judge(event, kindOf, kind));
  }

  // The part of a cell that a kind is about, by default the open gallery's: its inclusion, or else the cell with its name.
  about(cell, kind = this.kind) {
    const { parasite, other_inclusion, no_inclusion } = this.film;
    const corrected = kind === CORRECTED && cell.given === null;
    return cell.inclusion && (corrected ? isCorrected(cell) : [parasite, other_inclusion, no_inclusion].includes(kind)) ? cell.inclusion : cell;
  }

  addControls() {
    const list = this.part(".pictures"), queued = action => () => this.act(action);
    const once = action => event => event.detail > 1 || this.act(action);
    const turn = by => this.browse(Number([...list.options].at((list.selectedIndex + by) % list.length).value));
    const controls = {
      undo: once(() => this.undo()), restore: once(() => this.settle(true)), dismiss: once(() => this.settle(false)),
      earlier: queued(() => this.turnPage(-1)), later: queued(() => this.turnPage(1)),
      previous: queued(() => turn(-1)), next: queued(() => turn(1)),
      bare: () => this.toggle("bare"), wide: () => this.toggle("wide"), ...this.field.zooms,
    };
    for (const button of this.root.querySelectorAll("[data-do]")) button.onclick = controls[button.dataset.do];
    const keys = { u: "undo", "Ctrl+z": "undo", PageUp: "earlier", PageDown: "later", h: "bare", f: "wide" };
    const arrows = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -COLUMNS, ArrowDown: COLUMNS };
    for (const [key, name] of Object.entries(keys)) this.keys.set(key, controls[name]);
    for (const [key, by] of Object.entries(arrows)) this.keys.set(key, queued(() => this.step(by)));
  }

  toggle(look) {
    super.toggle(look);
    this.field.refit();
    if (look === "wide") this.bringIntoSight();
  }

  // ---- Changes

  // The chosen cell where it can be seen, if anywhere.
  chosenInSight() {
    const places = [this.part(".tile[aria-selected=true]"), this.part("polygon.lit")];
    return (this.inGallery ? places : places.reverse()).find(inSight);
  }

  bringIntoSight() {
    if (this.field.drawn?.has(this.chosen)) this.field.visit(this.chosen);
    for (const part of [".findings", ".sides"]) this.part(part).scrollIntoView({ block: "nearest" });
  }

  // Name the chosen cell, but only if it was on screen, as it now is, when the key went down.
  judge(event, kindOf, about) {
    if (this.isHasty(event)) return;
    if (this.chosen === null) return this.refuse(`Not recorded: ${this.ended ? "the gallery has ended" : "no cell is chosen"}.`);
    if (!this.chosenInSight()) {
      this.bringIntoSight();
      return this.refuse("Not recorded: this cell was out of sight.");
    }
    const cell = this.cells.get(this.chosen), call = this.about(cell, about), kind = kindOf(call);
    if (call !== cell && (cell.given ?? cell.called) >= this.removed && kind !== null) return this.refuse("Not recorded: this is marked as no red cell.");
    const change = [cell.id, cell.status === "added" && kind === this.removed ? null : kind, call.given, call !== cell];
    this.act(() => this.correct(...change));
  }

  async correct(id, kind, seen, ofInclusion) {
    const cell = await this.ask("correct", id, kind, seen, ofInclusion), call = ofInclusion ? cell.inclusion : cell;
    this.keep([cell]);
    if (call.given !== kind) throw this.overtaken("Not recorded", call);
    if (this.inGallery && kind !== null) await this.step(1);
    else this.paint();
  }

  async undo() {
    const cell = await this.ask("undo");
    if (!cell) return;
    this.keep([cell]);
    if (this.order.includes(cell.id)) await this.goTo(this.order.indexOf(cell.id));
    else this.choose(cell.id, false, cell.id);
    if (!cell.undone) throw this.overtaken("Not undone", cell.ofInclusion ? cell.inclusion : cell);
  }

  // Choose a point on bare glass, so that a key can add a cell there.
  async addSpot({ x, y }) {
    const { picture } = this.field.data, { id } = await this.ask("spot", picture, Math.floor(x), Math.floor(y));
    this.load(await this.ask("field", picture));
    this.choose(id, false);
  }

  // Show a cell that was changed elsewhere, and return the error that says so.
  overtaken(outcome, { given }) {
    this.paint();
    return new Error(`${outcome}: this cell has been ${given === null ? "given the model's name" : `marked “${this.marks[given][0]}”`} elsewhere.`);
  }

  // Restore or dismiss the vanished rows that are on screen, and no others.
  async settle(restore) {
    await this.ask("settle", restore, this.vanished);
  }

  // ---- Moving about

  keep(cells) {
    for (const cell of cells) this.cells.set(cell.id, cell);
  }

  async openSample(sample) {
    const order = await this.ask("gallery", this.kind, this.sample = sample);
    const options = this.pictures.flatMap(([name, own, quality], picture) =>
      sample !== null && own !== sample ? [] : new Option(pictureName(name, quality), picture));
    this.part(".pictures").replaceChildren(...options);
    await this.showGallery(this.kind, order);
    if (this.chosen === null) await this.browse(Number(options[0].value));
  }

  // A gallery keeps its order while it is open, so that no cell moves from under the pointer.
  async showGallery(kind, order) {
    await this.showPage(order, 0);
    Object.assign(this, { kind, order });
    this.choose(order[0] ?? null, true);
  }

  async showPage(order, page) {
    const tiles = await this.ask("tiles", order.slice(page * PAGE, (page + 1) * PAGE));
    this.keep(tiles);
    Object.assign(this, { page, tiles: new Map(tiles.map(({ id, url }) => [id, this.makeTile(id, url)])) });
    this.closeUps = new Map(tiles.map(({ id, closeUp }) => [id, closeUp]));
    this.part(".gallery").replaceChildren(...this.tiles.values());
  }

  async goTo(place) {
    if (!(place in this.order)) return;
    const page = Math.floor(place / PAGE);
    if (page !== this.page) await this.showPage(this.order, page);
    this.choose(this.order[place], true);
  }

  turnPage(by) {
    return this.goTo((this.page + by) * PAGE);
  }

  // One step past the last cell, none is chosen.
  async step(by) {
    const from = this.ended ? this.order.length : this.order.indexOf(this.chosen);
    if (from < 0) await this.goTo(this.page * PAGE);
    else if (by === 1 && from === this.order.length - 1) this.choose(null, true);
    else await this.goTo(from + by);
  }

  get ended() {
    return this.chosen === null && this.inGallery && this.order.length > 0;
  }

  choose(chosen, inGallery, toVisit = inGallery ? chosen : null) {
    Object.assign(this, { chosen, inGallery, toVisit });
    this.paint();
  }

  load(data) {
    this.keep(data.cells);
    this.field.load(data);
  }

  async browse(picture) {
    this.load(await this.ask("field", picture));
    this.choose(null, false);
  }

  // ---- Painting

  inWords({ called, given, percent }) {
    const model = called === null ? "not assessed" : `${this.marks[called][0]}, ${percent}% sure`;
    return given === null ? model : `${this.marks[given][0]} ✓ (the model: ${model})`;
  }

  describe(cell) {
    const { number, given, status, inclusion } = cell;
    if (status === "added") return given === null ? "Nothing was found here. Choose a kind to add a cell." : `Added: ${this.marks[given][0]} ✓.`;
    if (!inclusion) return `No red cell: ${this.inWords(cell)}.`;
    const plain = inclusion.given === null && [null, this.film.no_inclusion].includes(inclusion.called) && this.about(cell) === cell;
    const aside = status === "counted" ? "" : ` Not counted: ${this.uncounted[status]}.`;
    return `Cell ${number}: ${this.inWords(cell)}${plain ? "" : `; ${this.inWords(inclusion)}`}.${aside}`;
  }

  // Elements are replaced only if they have changed: a click is lost if its target goes between press and release.
  update(selector, elements) {
    const parent = this.part(selector), before = [...parent.children];
    elements.forEach((element, place) => !before[place] ? parent.append(element) : before[place].isEqualNode(element) || before[place].replaceWith(element));
    for (const extra of before.slice(elements.length)) extra.remove();
  }

  paint() {
    const cell = this.cells.get(this.chosen), focused = this.root.querySelector(":focus");
    this.paintNotices();
    this.paintGallery();
    this.paintFindings();
    this.part(".caption").textContent = cell ? `${this.pictures[cell.picture][0]}. ${this.describe(cell)}` : this.ended ? "That was the gallery's last cell." : "No cell is chosen.";
    for (const button of this.part(".labels").children) button.disabled = !cell;
    if (focused) this.keepFocus(focused);
    if (this.field.data) {
      if (!this.waiting || focused !== this.part(".pictures")) this.part(".pictures").value = this.field.data.picture;
      this.field.paint(this.cells, this, each => this.describe(each), this.chosen);
    }
    const closeUp = this.closeUps.get(this.chosen);
    Object.assign(this.part(".close-up"), closeUp ? { src: closeUp, hidden: false } : { hidden: true });
    this.placeRefusal();
    this.noteShown([this.chosen, cell?.given, cell?.inclusion?.given, Boolean(this.chosenInSight()), this.part(".labels").offsetTop].join());
  }

  // If a focused button goes, the keys stay in the widget, but not where one more Enter would confirm a cell.
  keepFocus(focused) {
    if (focused.isConnected && !focused.disabled && !focused.closest("[hidden]")) return;
    (this.part(`[role=tab][value="${focused.value}"]`) ?? this.part(".status")).focus({ preventScroll: true });
  }

  paintNotices() {
    const { unused, vanished, behind, failure, undoable } = this.tally, problem = this.problem || failure;
    const list = (selector, title, rows) => {
      this.part(selector).hidden = !rows.length;
      this.part(`${selector} summary`).textContent = `${title}: ${number(rows.length)}`;
      this.part(`${selector} summary + div`).textContent = rows.join("\n");
    };
    this.vanished = vanished;
    list(".vanished", "Corrections that have vanished from corrections.csv, as when a spreadsheet saves an older copy", vanished);
    list(".unused", "Rows of corrections.csv that could not be applied", unused);
    Object.assign(this.part(".problem"), { textContent: problem, hidden: !problem });
    this.part("[data-do=undo]").disabled = !undoable;
    this.part(".status").textContent = vanished.length ? "Some corrections have vanished."
      : problem ? "The tables and the report may be behind."
      : behind ? "Saved. Updating the tables and the report…" : "All saved. The tables and the report are up to date.";
  }

  paintGallery() {
    const { counts, corrected } = this.tally, first = this.page * PAGE;
    const open = kind => this.act(async () => this.showGallery(kind, await this.ask("gallery", kind, this.sample)));
    const tab = (kind, name, count) => count || kind === this.kind || kind === CORRECTED
      ? make("button", { role: "tab", value: kind, ariaSelected: kind === this.kind, onclick: () => open(kind) }, `${name} `, make("b", {}, number(count))) : [];
    this.update(".tabs", [...this.marks.flatMap(([name], kind) => tab(kind, name, counts[kind])), tab(CORRECTED, "✓ corrected", corrected)].flat());
    for (const [id, tile] of this.tiles) this.paintTile(id, tile);
    this.part(".range").textContent = !this.order.length ? "No such cells."
      : `${number(first + 1)}–${number(first + this.tiles.size)} of ${number(this.order.length)}${this.kind === CORRECTED ? "" : `, the ${this.kind === this.film.parasite ? "likeliest" : "least certain"} first`}`;
    this.part("[data-do=earlier]").disabled = !this.page;
    this.part("[data-do=later]").disabled = first + PAGE >= this.order.length;
  }

  makeTile(id, url) {
    const picture = make("img", { src: url, alt: "", draggable: false, decoding: "sync" });
    return make("div", { role: "option", onclick: () => this.act(() => this.choose(id, true)) }, picture, make("span", {}, ""));
  }

  paintTile(id, tile) {
    const cell = this.cells.get(id), call = cell.given >= this.removed ? cell : this.about(cell), given = this.marks[call.given];
    const look = !given ? "" : cell.given === this.removed ? "corrected removed" : "corrected";
    const title = `${this.pictures[cell.picture][0]}\n${this.describe(cell)}`;
    Object.assign(tile, { className: `tile ${look}`, ariaSelected: id === this.chosen, title });
    tile.lastChild.firstChild.data = given ? `✓ ${given[0]}` : `${call.percent}%`;
  }

  paintFindings() {
    if (!this.findings) return;
    const { sample, headline, lines, film } = this.findings;
    this.part(".findings p").replaceChildren(make("b", {}, sample), `: ${headline}`);
    this.update(".findings dl", [...lines, ...film].map(({ name, share, grade, raised }) => make("div", { className: raised ? "raised" : "" },
      make("dt", {}, name), make("dd", {}, share), make("dd", { className: "grade" }, grade))));
  }

  // A refusal stands under the chosen cell, or else under the gallery's last or over the buttons; and always in the window.
  placeRefusal() {
    const refusal = this.part(".refusal");
    if (refusal.hidden) return;
    const near = this.chosenInSight() ?? [this.ended && this.part(".tile:last-child")].find(inSight) ?? this.part(".caption");
    const { x, width, top, bottom } = near.getBoundingClientRect(), frame = this.root.getBoundingClientRect();
    const { offsetWidth: wide, offsetHeight: high } = refusal, below = bottom + high + 40 < Math.min(innerHeight, frame.bottom);
    refusal.style.left = `${Math.max(0, Math.min(frame.width - wide - 4, x + (width - wide) / 2 - frame.x))}px`;
    refusal.style.top = `${Math.max(0, Math.min(innerHeight - high - 40, below ? bottom + 6 : top - high - 10) - frame.y)}px`;
  }
}

export default rendering(Review);
