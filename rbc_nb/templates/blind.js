// The widget of a blind count. It shows one cell, of which the kernel's BlindSession tells it nothing but its looks.
const GOAL = 200;
const LAYOUT = `
<header>
  <select class="samples" aria-label="Sample"></select>
  <span class="status" role="status" tabindex="-1"></span>
  <button data-do="bare" aria-pressed="false">Hide outline <kbd>H</kbd></button>
  <button data-do="undo" disabled>Undo <kbd>U</kbd></button>
</header>
<p class="notes notice" hidden></p>
<div class="drawn">
  <svg role="img" aria-label="The cell to name, among its neighbours"></svg>
  <div>
    <p class="caption"></p>
    <progress aria-label="Cells judged"></progress>
    <div class="labels" role="group" aria-label="Name the cell"></div>
    <p class="quiet">Name the cell in the middle. None can be skipped, so give a hard one your best guess. You may stop at any time.</p>
    <p class="quiet"><span class="keys-off">Click the picture to use the keys.</span>
      <span class="keys-on">Esc gives the keys back to the notebook.</span></p>
  </div>
</div>
<p class="refusal" role="alert" hidden></p>`;

class BlindCount extends Widget {
  constructor(model, root) {
    super(model, root, LAYOUT);
    root.classList.add("blind");
    this.act(() => this.start());
  }

  async start() {
    const { names, samples, notes } = await this.ask("setup"), list = this.part(".samples");
    Object.assign(this.part(".notes"), { textContent: notes.join(" "), hidden: !notes.length });
    this.samples = samples.sort(([one], [other]) => naturally(one, other)).map(([sample]) => sample);
    list.append(...samples.map(([sample, judged]) => new Option(this.progress(sample, judged))));
    list.onchange = () => {
      const sample = this.samples[list.selectedIndex];
      this.root.focus({ preventScroll: true });
      this.act(async () => this.show(await this.ask("next", sample)));
    };
    names.forEach((name, kind) => this.addLabel(kind === names.length - 1 ? "x" : CLASS_KEYS[kind], [name], event => this.judge(event, kind)));
    const undo = event => event.detail > 1 || this.act(async () => this.show(await this.ask("undo"))), bare = () => this.toggle("bare");
    this.part("[data-do=undo]").onclick = undo;
    this.part("[data-do=bare]").onclick = bare;
    this.keys.set("u", undo).set("Ctrl+z", undo).set("h", bare);
    this.takeKeys();
    await this.show(await this.ask("next", this.samples[0]));
  }

  progress(sample, judged) {
    return `${sample} (${number(judged)} judged)`;
  }

  // Name the cell, but only if it was on screen when the key went down.
  judge(event, kind) {
    if (this.isHasty(event)) return;
    if (!this.state.spot) return this.refuse("Not recorded: every cell of this sample has been judged.");
    if (!inSight(this.part("polygon"))) {
      this.part(".drawn").scrollIntoView({ block: "nearest" });
      this.noteShown(Symbol());
      return this.refuse("Not recorded: this cell was out of sight.");
    }
    const { sample, spot } = this.state;
    this.act(() => this.ask("judge", sample, spot, kind).then(state => this.show(state), async error => {
      await this.show(await this.ask("next", sample));
      throw error;
    }));
  }

  async show(state) {
    const { sample, judged, cells, spot, url, side, outline } = state, goal = Math.min(GOAL, cells), svg = this.part("svg");
    if (spot) {
      await make("img", { src: url }).decode();
      const { x, y } = box(outline), corner = { x: x - side / 2, y: y - side / 2 };
      svg.setAttribute("viewBox", [corner.x, corner.y, side, side].join(" "));
      svg.replaceChildren(draw("image", { href: url, ...corner, width: side, height: side }),
        draw("polygon", { points: outline.join(" "), transform: "translate(.5 .5)" }));
    } else svg.replaceChildren();
    const list = this.part(".samples"), { undoable, last } = this.tally, focused = this.root.querySelector(":focus");
    list.selectedIndex = this.samples.indexOf(sample);
    list.selectedOptions[0].text = this.progress(sample, judged);
    this.part(".caption").textContent = !spot ? `All ${number(cells)} cells are judged.`
      : judged < goal ? `${number(judged)} of ${number(goal)} cells judged.` : `${number(judged)} cells judged: enough for most uses.`;
    Object.assign(this.part("progress"), { max: goal || 1, value: judged });
    this.part(".status").textContent = last && `Saved: ${last}.`;
    this.part("[data-do=undo]").disabled = !undoable;
    for (const button of this.part(".labels").children) button.disabled = !spot;
    if (focused?.disabled) this.root.focus({ preventScroll: true });
    this.state = state;
    this.noteShown(spot);
  }
}

export default rendering(BlindCount);
