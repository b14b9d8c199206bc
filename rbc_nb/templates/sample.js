// The galleries and the viewer of a sample's page.
const { marks, classes, traits, pictures, folder, firstBeside, filmKinds } = JSON.parse(byId("setup").textContent);
const PAGE = 60, TILE_PIXELS = 96, PACKS_KEPT = 200;

// Sketches. A pack is in the page, or is a script beside it that calls deliverPack. One that is missing is null.
const packs = new Map(), awaited = new Map();
const WHY_MISSING = location.protocol === "file:"
  ? `They are in the folder ${folder}, which has to lie beside this page.`
  : `They are in the folder ${folder}. Either that is not beside this page, or the server does not let a page read other files: in JupyterLab, open this page from the file browser and click Trust HTML.`;

function deliverPack(name, pack) {
  awaited.get(name)?.(pack);
  awaited.delete(name);
}

function readPack(name) {
  const inPage = byId(`pack-${name}`);
  if (inPage) return JSON.parse(inPage.textContent);
  return new Promise(resolve => {
    awaited.set(name, resolve);
    const script = make("script", { src: beside(`${encodeURIComponent(folder)}/${name}.js`) });
    script.onload = script.onerror = () => {
      if (awaited.has(name)) {
        byId("missing").replaceChildren(make("b", {}, "Some pictures cannot be shown."), ` ${WHY_MISSING} The findings and the examples are complete without them.`);
        byId("missing").hidden = false;
      }
      deliverPack(name, null);
      script.remove();
    };
    document.head.append(script);
  });
}

async function loadSketch({ sketch: [name, place] }) {
  if (!packs.has(name)) {
    if (packs.size >= PACKS_KEPT) packs.delete([...packs.keys()].find(kept => !awaited.has(kept)));
    packs.set(name, readPack(name));
  }
  const pack = await packs.get(name);
  return pack && { url: pack[place][0], outlines: pack[place][1] };
}

// Cells. One is a picture and an index into its arrays.
const isCounted = (picture, index) => picture.kinds[index] < classes.length;
const isCorrected = (picture, index) => index in picture.corrected;
const label = name => traits.includes(name) ? name.replace("shape_", "shape: ") : name;
const ofKind = kind => (picture, index) => picture.kinds[index] === kind;
const withTrait = place => (picture, index) => picture.traits[index] >> place & 1;

function cellsOf(pictures, test) {
  const cells = [];
  for (const picture of pictures) picture.kinds.forEach((_, index) => test(picture, index) && cells.push({ picture, index }));
  return cells;
}

// A parasitised cell, or one that is no red cell, has an entry in its picture's `film` in place of an index.
function filmCells(pictures, wanted) {
  return pictures.flatMap(picture => picture.film.flatMap(([kind, , outline, confidence, corrected], place) =>
    wanted && kind !== wanted ? [] : { picture, place, film: { kind, outline, confidence, corrected } }));
}

const outlineOf = ({ film, index }, sketch) => film?.outline ?? sketch.outlines[index];

function describe({ picture, index, film }) {
  if (film) return `${filmKinds[film.kind][0]} (${film.corrected ? "corrected" : `${Math.round(100 * film.confidence)}% sure`})`;
  const [name] = marks[picture.kinds[index]];
  if (!isCounted(picture, index)) return `Cell ${picture.first + index}: not counted, ${name}${picture.corrected[index] ? `; named ${picture.corrected[index]} by a person` : ""}`;
  const others = traits.filter((_, place) => withTrait(place)(picture, index)).map(label);
  return [`Cell ${picture.first + index}: ${name} (${isCorrected(picture, index) ? "corrected" : `${picture.sure[index]}% sure`})`, ...others].join(", ");
}

// A toolbar is one stop for Tab, and the arrow keys move among its buttons.
function makeCurrent(toolbar, current = toolbar.querySelector("button")) {
  for (const button of toolbar.querySelectorAll("button")) button.tabIndex = button === current ? 0 : -1;
}

// The button that is nearest in the line above or below: in this toolbar, or else in the next of its kind.
function neighbourInLine(button, toolbar, step) {
  const from = button.getBoundingClientRect(), peers = [...document.getElementsByClassName(toolbar.classList[0])];
  const distance = other => {
    const to = other.getBoundingClientRect(), down = step * (to.top + to.bottom - from.top - from.bottom) / 2;
    return down < from.height / 2 ? Infinity : 1000 * Math.round(down / from.height) + Math.abs(to.left - from.left);
  };
  const buttons = [toolbar, peers[peers.indexOf(toolbar) + step]].flatMap(peer => [...peer?.querySelectorAll("button") ?? []]);
  return buttons.reduce((best, other) => distance(other) < distance(best) ? other : best, button);
}

addEventListener("focusin", ({ target }) => {
  const toolbar = target.closest?.("[role=toolbar]");
  if (toolbar) makeCurrent(toolbar, target);
});
addEventListener("keydown", event => {
  const { target } = event, toolbar = target.closest?.("[role=toolbar]");
  if (!toolbar || event.altKey || event.ctrlKey || event.metaKey) return;
  const buttons = [...toolbar.querySelectorAll("button")], place = buttons.indexOf(target);
  const move = {
    ArrowLeft: () => buttons[place - 1], ArrowRight: () => buttons[place + 1], Home: () => buttons[0], End: () => buttons.at(-1),
    ArrowUp: () => neighbourInLine(target, toolbar, -1), ArrowDown: () => neighbourInLine(target, toolbar, 1),
  }[event.key];
  if (!move) return;
  event.preventDefault();
  move()?.focus();
});

// Galleries. The examples come with the page; the other tiles are cut from the sketches, at the same scale.
function activate(tile, cell) {
  tile.title = tile.ariaLabel = `${cell.picture.name}\n${describe(cell)}`;
  tile.onclick = () => viewer.choose(cell, tile);
  return tile;
}

async function paint(tiles) {
  for (const picture of new Set(tiles.map(({ cell }) => cell.picture))) {
    const sketch = await loadSketch(picture), own = tiles.filter(({ cell }) => cell.picture === picture);
    if (!sketch) {
      for (const { canvas } of own) canvas.replaceWith(make("small", {}, "no picture"));
      continue;
    }
    const image = make("img", { src: sketch.url });
    await image.decode();
    const zoom = image.naturalWidth / picture.width;
    for (const { canvas, cell } of own) {
      const { x, y } = box(outlineOf(cell, sketch)), side = (filmKinds[cell.film?.kind]?.[3] ?? TILE_CELLS) * picture.diameter * zoom;
      canvas.getContext("2d").drawImage(image, x * zoom - side / 2, y * zoom - side / 2, side, side, 0, 0, TILE_PIXELS, TILE_PIXELS);
    }
  }
}

function fullGallery(name, cells) {
  const left = [...cells], more = make("button", { className: "link" });
  const gallery = make("div", { className: "gallery all", role: "toolbar", ariaLabel: `All cells: ${label(name)}` }, more);
  function addPage() {
    const tiles = left.splice(0, PAGE).map(cell => ({ cell, canvas: make("canvas", { width: TILE_PIXELS, height: TILE_PIXELS }) }));
    const buttons = tiles.map(({ cell, canvas }) => activate(make("button", { className: `tile${cell.film?.corrected || isCorrected(cell.picture, cell.index) ? " corrected" : ""}` }, canvas), cell));
    more.before(...buttons);
    more.textContent = `${number(left.length)} more`;
    if (!left.length) more.remove();
    makeCurrent(gallery, buttons[0]);
    paint(tiles);
    return buttons[0];
  }
  more.onclick = () => addPage().focus();
  addPage();
  return gallery;
}

// The cells behind a class's percentage. Without a name, those that a person named and that are in no percentage.
function membersOf(name) {
  if (!name) return cellsOf(pictures, (picture, index) => picture.corrected[index] && !(picture.quality === "ok" && isCounted(picture, index)));
  const test = classes.includes(name) ? ofKind(classes.indexOf(name)) : withTrait(traits.indexOf(name));
  return cellsOf(pictures.filter(picture => picture.quality === "ok" && !picture.passed_over.includes(name)), test);
}

function setUpClass(row) {
  const name = row.dataset.class, cells = membersOf(name), sure = ({ picture, index }) => picture.sure[index];
  const whole = () => make("td", { colSpan: 5 }, make("small", {}, "The least certain morphology first."), fullGallery(name, cells.toSorted((a, b) => sure(a) - sure(b))));
  setUpGallery(row, cells.length, (picture, index) => ({ picture, index }), () => make("tr", { className: "full" }, whole()));
}

function setUpFilm(part) {
  const kind = part.dataset.film, likeliestFirst = kind === "parasite";
  const cells = filmCells(pictures, kind).filter(({ picture, film }) => picture.quality === "ok" || (likeliestFirst && film.corrected));
  cells.sort((a, b) => (likeliestFirst ? -1 : 1) * (a.film.confidence - b.film.confidence));
  const whole = () => make("div", { className: "full" }, make("small", {}, `The ${likeliestFirst ? "likeliest" : "least certain"} first.`), fullGallery(filmKinds[kind][0], cells));
  setUpGallery(part, cells.length, (picture, place) => cells.find(cell => cell.picture === picture && cell.place === place), whole);
}

// Bring the examples in a row to life, and offer all its cells if there are more.
function setUpGallery(row, count, cellAt, whole) {
  const gallery = row.querySelector(".gallery");
  for (const tile of gallery.children) {
    const [place, index] = tile.dataset.cell.split(" ").map(Number);
    activate(tile, cellAt(pictures[place], index));
  }
  if (count > gallery.children.length) {
    let full;
    const toggle = make("button", { className: "link", ariaExpanded: false }, "all");
    toggle.onclick = () => {
      if (full) full.hidden = !full.hidden;
      else row.after(full = whole());
      Object.assign(toggle, { textContent: full.hidden ? "all" : "close", ariaExpanded: !full.hidden });
    };
    gallery.append(toggle);
  }
  makeCurrent(gallery);
}

// The viewer: one picture at a time, with zoom and a filter that stays from picture to picture.
const FILTERS = [
  { name: "all", test: () => true, plain: true, film: "" },
  ...marks.map(([name, colour, tag], kind) => ({ name, colour, tag, look: kind < classes.length ? "" : "uncounted", test: ofKind(kind) })),
  ...traits.map((name, place) => ({ name: label(name), test: withTrait(place) })),
  ...Object.entries(filmKinds).map(([film, [name, colour, tag]]) => ({ name, colour, tag, look: "boxed", test: () => false, film })),
  { name: "✓ corrected", test: isCorrected },
  { name: "no outlines", test: () => false, plain: true },
];
const filmIn = (picture, { film }) => film === undefined ? [] : filmCells([picture], film);

class Viewer extends Zoomable {
  constructor(element) {
    const [svg, select, legend, caption, wayBack] = ["svg", "select", ".legend", ".caption", ".way-back"].map(part => element.querySelector(part));
    super(svg);
    Object.assign(this, { element, select, legend, caption, wayBack, filter: FILTERS[0] });
    for (const { name, quality } of pictures) select.add(new Option(pictureName(name, quality)));
    select.onchange = () => this.show(pictures[select.selectedIndex]);
    const step = by => this.show(pictures.at((select.selectedIndex + by) % pictures.length));
    const actions = {
      previous: () => step(-1), next: () => step(1), ...this.zooms,
      back: () => this.back(), chosen: () => this.show(this.chosen.picture),
    };
    for (const button of element.querySelectorAll("[data-do]")) button.onclick = actions[button.dataset.do];
    const pan = (right, down) => () => this.look(this.view.x + right * this.view.across / 5, this.view.y + down * this.view.across / 5, this.view.zoom);
    const keys = {
      "+": actions.in, "=": actions.in, "-": actions.out, 0: actions.fit, PageUp: actions.previous, PageDown: actions.next,
      ArrowLeft: pan(-1, 0), ArrowRight: pan(1, 0), ArrowUp: pan(0, -1), ArrowDown: pan(0, 1),
    };
    svg.onkeydown = event => {
      if (!keys[event.key] || event.altKey || event.ctrlKey || event.metaKey) return;
      event.preventDefault();
      keys[event.key]();
    };
    element.onkeydown = event => void (event.key === "Escape" && this.back());
    svg.ondblclick = event => this.zoomBy(2, this.under(event));
  }

  look(x, y, zoom) {
    const across = this.picture.width / zoom, down = this.picture.height / zoom;
    this.frame(this.picture, { x, y, zoom, across, down });
    this.svg.style.fontSize = `${Math.max(across, down) / 55}px`;
  }

  mostZoom() {
    return Math.max(4, this.picture.width / (this.picture.diameter || 100) / 2);
  }

  // Show a picture: close up on the chosen cell if that lies in it, and otherwise whole.
  async show(picture) {
    this.select.selectedIndex = pictures.indexOf(picture);
    const sketch = await loadSketch(picture);
    if (picture !== pictures[this.select.selectedIndex]) return; // another was asked for meanwhile
    const chosen = this.chosen?.picture === picture ? this.chosen : null;
    Object.assign(this, { picture, sketch, centre: sketch && chosen && box(outlineOf(chosen, sketch)) });
    if (this.centre) this.look(this.centre.x, this.centre.y, Math.max(1, picture.width / picture.diameter / 8));
    else this.look(0, 0, 1);
    const counted = `${cellsOf([picture], isCounted).length} of ${picture.kinds.length} cells counted${picture.defects ? `; ${picture.defects}` : ""}`;
    const state = chosen ? describe(chosen) : picture.quality === "ok" ? counted : `Left out: ${picture.quality}`;
    this.caption.textContent = `${picture.name}. ${state}.${sketch ? "" : ` This is one of the pictures that cannot be shown. ${WHY_MISSING}`}`;
    this.drawLegend();
    this.drawCells();
  }

  // Show a picture and take the keys, until `back` returns them to the button that asked for it.
  async visit(picture, origin) {
    this.origin = origin;
    this.wayBack.hidden = false;
    this.wayBack.firstChild.textContent = origin.matches(".tile") ? "Back to the gallery" : "Back to the list";
    this.wayBack.lastChild.hidden = !this.chosen;
    await this.show(picture);
    this.svg.focus({ preventScroll: true });
    for (const part of [this.wayBack, this.select]) part.scrollIntoView({ block: "nearest" });
  }

  choose(cell, tile) {
    document.querySelector(".tile[aria-current]")?.removeAttribute("aria-current");
    tile.ariaCurrent = true;
    this.chosen = cell;
    this.visit(cell.picture, tile);
  }

  back() {
    this.origin?.closest(".full[hidden]")?.previousElementSibling.querySelector(".link").click();
    this.origin?.focus();
  }

  drawLegend() {
    const buttons = FILTERS.flatMap(filter => {
      const count = cellsOf([this.picture], filter.test).length + filmIn(this.picture, filter).length;
      if (!count && !filter.plain && filter !== this.filter) return [];
      const button = make("button", { className: filter.plain ? "plain" : "", ariaPressed: filter === this.filter }, filter.plain ? filter.name : ` ${filter.name} ${count}`);
      if (filter.colour) button.prepend(make("span", { className: `swatch ${filter.look}`, style: `border-color: ${filter.colour}` }, filter.tag));
      button.onclick = () => {
        this.filter = filter;
        for (const other of buttons) other.ariaPressed = other === button;
        this.drawCells();
      };
      return [button];
    });
    this.legend.replaceChildren(...buttons);
    makeCurrent(this.legend, this.legend.querySelector("[aria-pressed=true]"));
  }

  drawCells() {
    const { picture, sketch, filter, centre } = this;
    if (!sketch) return this.svg.replaceChildren();
    const rims = draw("g", { class: filter.plain ? "" : "filtered", transform: "translate(.5 .5)" }), tags = draw("g", {});
    for (const { index } of cellsOf([picture], filter.test)) {
      const [, stroke, tag] = marks[picture.kinds[index]], outline = sketch.outlines[index], { top } = box(outline);
      const look = !isCounted(picture, index) ? "uncounted" : tag ? "tagged" : "", text = tag + (isCorrected(picture, index) ? "✓" : "");
      rims.append(draw("polygon", { points: outline.join(" "), stroke, class: look }, draw("title", {}, describe({ picture, index }))));
      if (text) tags.append(draw("text", top, text));
    }
    for (const cell of filmIn(picture, filter)) {
      const { kind, outline, corrected } = cell.film, [, stroke, tag] = filmKinds[kind], text = tag + (corrected ? "✓" : "");
      rims.append(draw("polygon", { points: outline.join(" "), stroke, class: `boxed${tag ? " tagged" : ""}` }, draw("title", {}, describe(cell))));
      if (text) tags.append(draw("text", box(outline).top, text));
    }
    if (centre) tags.append(drawChosen(centre, picture.diameter));
    this.svg.replaceChildren(drawPicture(sketch.url, picture), rims, tags);
  }
}

const viewer = new Viewer(document.querySelector(".viewer"));
document.body.classList.add("scripts");
document.querySelectorAll("[data-class]").forEach(setUpClass);
document.querySelectorAll("[data-film]").forEach(setUpFilm);
for (const button of document.querySelectorAll("[data-picture]")) {
  button.onclick = () => viewer.visit(pictures.find(({ name }) => [name, name.replace(/, field \d+$/, "")].includes(button.dataset.picture)), button);
}
viewer.show(pictures.find(({ quality }) => quality === "ok") ?? pictures[0]).then(() => document.body.classList.add("ready"));
firstBeside.forEach(name => loadSketch({ sketch: [name, 0] })); // tells at once if the folder was left behind
