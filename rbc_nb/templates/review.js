// The review widget. It shows what the kernel's ReviewSession answers, and nothing as changed before that has been saved.
const COLUMNS = 8, PAGE = 4 * COLUMNS, CORRECTED = -1, PATIENCE = 4000, KEYS = "1234567890qwertyiopasdfghjkl";
const LAYOUT = `
<header>
  <select class="samples" aria-label="Sample"></select>
  <span class="status" role="status"></span>
  <button data-do="undo" disabled>Undo <kbd>U</kbd></button>
</header>
<p class="problem" role="alert" hidden></p>
<details class="unused" hidden><summary></summary><div></div></details>
<div class="tabs" role="tablist" aria-label="Gallery"></div>
<div class="sides">
  <section>
    <nav><span class="range quiet"></span>
      <button data-do="earlier" aria-label="Previous page">‹</button><button data-do="later" aria-label="Next page">›</button></nav>
    <div class="gallery" role="listbox" aria-label="Cells" style="--columns: ${COLUMNS}"></div>
  </section>
  <section>
    <nav><button data-do="previous" aria-label="Previous picture">‹</button><select class="pictures" aria-label="Picture"></select>
      <button data-do="next" aria-label="Next picture">›</button><button data-do="out" aria-label="Zoom out">−</button>
      <button data-do="in" aria-label="Zoom in">+</button><button data-do="fit">Fit</button></nav>
    <svg role="img" aria-label="The picture with its cells outlined"></svg>
  </section>
</div>
<p class="caption"></p>
<div class="labels" role="group" aria-label="Name the chosen cell"></div>
<p class="quiet">Click a cell in the gallery or the picture, then its class or that key. Arrow keys move. Drag the picture, and zoom with Ctrl + wheel.</p>`;

const swatch = ([, colour, tag]) => make("span", { className: "swatch", style: `border-color: ${colour}` }, tag);

// A picture with its outlines, in which a click chooses a cell.
class Field extends Zoomable {
  constructor(svg, choose) {
    super(svg, ({ dataset: { cell } }) => cell && choose(Number(cell)));
  }

  load(data) {
    this.data = data;
    this.boxes = new Map(data.cells.map(({ id }, place) => [id, box(data.outlines[place])]));
    this.layer = draw("g", { transform: "translate(.5 .5)" });
    this.svg.replaceChildren(drawPicture(data.url, data), this.layer);
    this.look(0, 0, 1);
  }

  // At zoom 1 the whole picture fits.
  look(x, y, zoom) {
    const { width, height } = this.data, shape = this.svg.clientWidth / this.svg.clientHeight || 4 / 3;
    const across = Math.max(width, height * shape) / zoom;
    this.frame(this.data, { x, y, zoom, across, down: across / shape });
    this.svg.style.fontSize = `${across / 40}px`;
  }

  zoomFor(cellsAcross) {
    return Math.max(1, this.view.across * this.view.zoom / (cellsAcross * (this.data.diameter || 50)));
  }

  mostZoom() {
    return this.zoomFor(1.5);
  }

  visit(id) {
    const { x, y } = this.boxes.get(id);
    this.look(x, y, this.zoomFor(8));
  }

  paint(cells, marks, describe, chosen) {
    const rims = [], tags = [];
    this.data.cells.forEach(({ id }, place) => {
      const cell = cells.get(id), kind = cell.given ?? cell.called, { top } = this.boxes.get(id);
      const counted = cell.status === "counted" && kind < marks.length - 1;
      const [, stroke, tag] = counted || cell.given !== null ? marks[kind] : ["", "#777777", ""];
      const look = !counted ? "uncounted" : tag ? "tagged" : "", text = tag + (cell.given === null ? "" : "✓");
      rims.push(draw("polygon", { points: this.data.outlines[place].join(" "), stroke, class: id === chosen ? `${look} lit` : look, "data-cell": id }, draw("title", {}, describe(cell))));
      if (text) tags.push(draw("text", top, text));
      if (id === chosen) tags.push(drawChosen(this.boxes.get(id), this.data.diameter));
    });
    this.layer.replaceChildren(...rims, ...tags);
  }
}

class Review {
  constructor(model, root) {
    root.innerHTML = LAYOUT;
    Object.assign(this, { model, root, sample: null, chosen: null, order: [], page: 0, inGallery: true });
    Object.assign(this, { cells: new Map(), urls: new Map(), awaited: new Map(), queue: Promise.resolve(), waiting: 0 });
    this.field = new Field(this.part("svg"), id => this.act(() => this.choose(id, false)));
    this.act(() => this.start());
  }

  part(selector) {
    return this.root.querySelector(selector);
  }

  // Actions run one after the other, so keys that are typed ahead fall on the cells that they were meant for.
  // After one fails, those behind it are dropped: they would fall on the wrong cell.
  act(action) {
    if (!this.waiting++) this.failed = false;
    this.root.ariaBusy = true;
    this.queue = this.queue.then(() => this.failed || action()).catch(error => {
      this.failed = true;
      this.complain(error.message);
    }).then(() => {
      if (--this.waiting) return;
      this.root.ariaBusy = false;
      this.follow();
    });
  }

  complain(message) {
    Object.assign(this.part(".problem"), { textContent: message, hidden: !message });
  }

  ask(name, ...values) {
    const id = Math.random(), late = "Waiting for the kernel. If it was restarted, run this cell again: your corrections are saved.";
    const timer = setTimeout(() => this.complain(late), PATIENCE);
    return new Promise((resolve, reject) => {
      this.awaited.set(id, ({ error, result, tally }) => {
        clearTimeout(timer);
        if (error) return reject(new Error(error));
        this.complain(this.behind ?? "");
        this.tally = tally;
        resolve(result);
      });
      this.model.send({ id, name, arguments: values, sample: this.sample });
    });
  }

  receive(message) {
    if (message.updated) {
      if (message.error || this.behind) this.complain(message.error);
      this.behind = message.error;
      this.part(".status").textContent = message.error ? "The tables and the report are behind." : "All saved. The tables and the report are up to date.";
    }
    this.awaited.get(message.id)?.(message);
    this.awaited.delete(message.id);
  }

  async start() {
    Object.assign(this, await this.ask("setup"));
    const samples = [...new Set(this.pictures.map(([, sample]) => sample))], removed = this.marks.length - 1;
    const [bySample, byPicture] = [this.part(".samples"), this.part(".pictures")];
    bySample.append(new Option(`All samples (${number(samples.length)})`), ...samples.map(sample => new Option(sample)));
    bySample.onchange = () => {
      const sample = samples[bySample.selectedIndex - 1] ?? null;
      this.root.focus({ preventScroll: true });
      this.act(() => this.openSample(sample));
    };
    byPicture.onchange = () => {
      const picture = Number(byPicture.value);
      this.root.focus({ preventScroll: true });
      this.act(() => this.browse(picture));
    };

    const labels = [
      ...this.marks.map((mark, kind) => [kind === removed ? "x" : KEYS[kind], [swatch(mark), mark[0]], () => this.correct(kind)]),
      ["Enter", ["confirm"], () => this.correct(this.kindOf(this.chosen))],
      ["Backspace", ["model's name"], () => this.correct(null)],
    ];
    this.part(".labels").append(...labels.map(([key, text, action]) =>
      make("button", { onclick: () => this.act(action) }, ...text, key ? make("kbd", {}, key.length > 1 ? key : key.toUpperCase()) : "")));
    const turn = by => this.browse(Number([...byPicture.options].at((byPicture.selectedIndex + by) % byPicture.length).value));
    const actions = {
      undo: () => this.undo(), earlier: () => this.goTo((this.page - 1) * PAGE), later: () => this.goTo((this.page + 1) * PAGE),
      previous: () => turn(-1), next: () => turn(1), ...this.field.zooms,
    };
    for (const button of this.root.querySelectorAll("[data-do]")) button.onclick = () => this.act(actions[button.dataset.do]);
    const keys = new Map([
      ...labels.map(([key, , action]) => [key, action]), ["u", actions.undo], ["PageUp", actions.earlier], ["PageDown", actions.later],
      ["ArrowLeft", () => this.step(-1)], ["ArrowRight", () => this.step(1)],
      ["ArrowUp", () => this.step(-COLUMNS)], ["ArrowDown", () => this.step(COLUMNS)],
    ]);
    this.root.onkeydown = event => {
      const key = event.key.length > 1 ? event.key : event.key.toLowerCase(), command = event.ctrlKey || event.metaKey;
      const action = command ? key === "z" && !event.shiftKey && actions.undo : !event.altKey && keys.get(key);
      if (!action || event.target.matches("select") || (key === "Enter" && event.target !== this.root)) return;
      event.preventDefault();
      event.stopPropagation();
      if (!event.repeat || key.startsWith("Arrow") && !this.waiting) this.act(action);
    };
    // The keys stay with the widget, whatever is clicked or redrawn in it. In the notebook they would cut cells.
    this.root.onmousedown = event => {
      if (event.target.closest("select, .problem, .unused, .caption")) return;
      event.preventDefault();
      this.root.focus({ preventScroll: true });
    };
    const abnormal = this.tally.counts.findIndex((count, kind) => count && kind < removed && this.marks[kind][2]);
    this.kind = Math.max(0, abnormal);
    await this.openSample(null);
  }

  kindOf(id) {
    const cell = this.cells.get(id);
    return cell?.given ?? cell?.called;
  }

  describe({ number, called, given, sure, status }) {
    const model = `${this.marks[called][0]}, ${sure}% sure`, aside = status === "counted" ? "" : ` Not counted: ${this.uncounted[status]}.`;
    return `Cell ${number}: ${given === null ? model : `${this.marks[given][0]} ✓ (the model: ${model})`}.${aside}`;
  }

  keep(cells) {
    for (const cell of cells) this.cells.set(cell.id, cell);
  }

  async openSample(sample) {
    this.sample = sample;
    const options = this.pictures.flatMap(([name, own, quality], picture) =>
      sample !== null && own !== sample ? [] : new Option(pictureName(name, quality), picture));
    this.part(".pictures").replaceChildren(...options);
    await this.openGallery(this.kind);
    if (this.chosen === null) await this.browse(Number(options[0].value));
  }

  // A gallery keeps its order while it is open, so that no cell moves from under the pointer.
  async openGallery(kind) {
    const order = await this.ask("gallery", kind, this.sample);
    Object.assign(this, { kind, order, page: -1, chosen: null, urls: new Map() });
    await this.goTo(0);
  }

  async goTo(place) {
    if (place < 0 || place && place >= this.order.length) return;
    const page = Math.floor(place / PAGE);
    if (page !== this.page) {
      const tiles = await this.ask("tiles", this.order.slice(page * PAGE, (page + 1) * PAGE));
      this.keep(tiles);
      Object.assign(this, { page, urls: new Map(tiles.map(({ id, url }) => [id, url])) });
    }
    this.choose(this.order[place] ?? null, true);
  }

  async step(by) {
    const place = this.order.indexOf(this.chosen);
    await this.goTo(place < 0 ? this.page * PAGE : place + by);
  }

  choose(id, inGallery) {
    Object.assign(this, { chosen: id, inGallery, toVisit: inGallery ? id : null });
    this.paint();
  }

  async load(picture) {
    if (this.field.data?.picture === picture) return;
    const data = await this.ask("field", picture);
    this.keep(data.cells);
    this.field.load(data);
  }

  async browse(picture) {
    await this.load(picture);
    this.choose(null, false);
  }

  // The picture follows the chosen cell only once no key is waiting.
  follow() {
    const id = this.toVisit;
    if (id === null || id === undefined || this.failed) return;
    this.toVisit = null;
    this.act(async () => {
      await this.load(this.cells.get(id).picture);
      this.field.visit(id);
      this.paint();
    });
  }

  saved(cell) {
    this.keep([cell]);
    this.part(".status").textContent = "Saved. Updating the tables and the report…";
    this.paint();
  }

  async correct(kind) {
    if (this.chosen === null) return;
    this.saved(await this.ask("correct", this.chosen, kind));
    if (this.inGallery && kind !== null) await this.step(1);
  }

  async undo() {
    const cell = await this.ask("undo");
    if (!cell) return;
    this.saved(cell);
    if (this.order.includes(cell.id)) return this.goTo(this.order.indexOf(cell.id));
    this.choose(cell.id, false);
    this.toVisit = cell.id;
  }

  paintTile(id, url) {
    const cell = this.cells.get(id), given = cell.given === null ? null : this.marks[cell.given];
    const look = !given ? "" : cell.given === this.marks.length - 1 ? "corrected removed" : "corrected";
    const title = `${this.pictures[cell.picture][0]}\n${this.describe(cell)}`;
    return make("div", { className: `tile ${look}`, role: "option", ariaSelected: id === this.chosen, title, onclick: () => this.act(() => this.choose(id, true)) },
      make("img", { src: url, alt: "", draggable: false, decoding: "sync" }), make("span", {}, given ? `✓ ${given[0]}` : `${cell.sure}%`));
  }

  // Elements are replaced only if they have changed: a click is lost if its target goes between press and release.
  update(selector, elements) {
    const parent = this.part(selector), before = [...parent.children];
    elements.forEach((element, place) => !before[place] ? parent.append(element) : before[place].isEqualNode(element) || before[place].replaceWith(element));
    for (const extra of before.slice(elements.length)) extra.remove();
  }

  paint() {
    const { counts, corrected, unused, undoable } = this.tally, first = this.page * PAGE, cell = this.cells.get(this.chosen);
    const tab = (kind, name, count) => count || kind === this.kind || kind === CORRECTED ? make("button",
      { role: "tab", ariaSelected: kind === this.kind, onclick: () => this.act(() => this.openGallery(kind)) }, `${name} `, make("b", {}, number(count))) : [];
    this.update(".tabs", [...this.marks.flatMap(([name], kind) => tab(kind, name, counts[kind])), tab(CORRECTED, "✓ corrected", corrected)].flat());
    this.update(".gallery", [...this.urls].map(([id, url]) => this.paintTile(id, url)));
    this.part(".range").textContent = this.order.length ? `${number(first + 1)}–${number(first + this.urls.size)} of ${number(this.order.length)}${this.kind === CORRECTED ? "" : ", the least certain first"}` : "No such cells.";
    this.part("[data-do=earlier]").disabled = !this.page;
    this.part("[data-do=later]").disabled = first + PAGE >= this.order.length;
    this.part("[data-do=undo]").disabled = !undoable;
    this.part(".unused").hidden = !unused.length;
    this.part(".unused summary").textContent = `Rows of corrections.csv that could not be applied: ${number(unused.length)}`;
    this.part(".unused div").textContent = unused.join("\n");
    this.part(".caption").textContent = cell ? `${this.pictures[cell.picture][0]}. ${this.describe(cell)}` : "No cell is chosen.";
    for (const button of this.part(".labels").children) button.disabled = !cell;
    if (!this.field.data) return;
    this.part(".pictures").value = this.field.data.picture;
    this.field.paint(this.cells, this.marks, each => this.describe(each), this.chosen);
  }
}

export default {
  render({ model, el }) {
    const root = make("div", { className: "rbc-review", tabIndex: 0 });
    root.dataset.lmSuppressShortcuts = true;
    el.append(root);
    const review = new Review(model, root), receive = message => review.receive(message);
    model.on("msg:custom", receive);
    return () => model.off("msg:custom", receive);
  },
};
