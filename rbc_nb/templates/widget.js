// What the review and the blind count share: talking to the kernel, and the keys. It goes in front of review.js and blind.js.
const PATIENCE = 4000, CLASS_KEYS = "1234567890qwertyiopasdgjkl";
const naturally = new Intl.Collator("en", { numeric: true }).compare;

// Whether the middle of an element can be seen: it is neither scrolled away, nor clipped, nor covered.
function inSight(element) {
  if (!element) return false;
  const { x, y, width, height } = element.getBoundingClientRect();
  return width > 0 && element.parentElement.closest(".gallery, svg").contains(document.elementFromPoint(x + width / 2, y + height / 2));
}

// A key's name. Digits go by their place, since some keyboards need Shift for them.
function keyName({ key, code, shiftKey, ctrlKey, metaKey, altKey }) {
  const name = /^Digit(\d)$/.exec(code)?.[1] ?? (key.length > 1 ? key : key.toLowerCase());
  return [(ctrlKey || metaKey) && "Ctrl", altKey && "Alt", shiftKey && "Shift", name].filter(Boolean).join("+");
}

class Widget {
  constructor(model, root, layout) {
    root.innerHTML = layout;
    Object.assign(this, { model, root, sample: null, keys: new Map(), awaited: new Map(), queue: Promise.resolve(), waiting: 0 });
  }

  part(selector) {
    return this.root.querySelector(selector);
  }

  // ---- Talking to the kernel

  ask(name, ...values) {
    const id = Math.random(), late = "Waiting for the kernel. If it was restarted, run this cell again.";
    const timer = setTimeout(() => this.refuse(late), PATIENCE);
    return new Promise((resolve, reject) => {
      this.awaited.set(id, ({ error, result, tally }) => {
        clearTimeout(timer);
        if (this.part(".refusal").textContent === late) this.refuse("");
        if (error) return reject(new Error(error));
        this.tally = tally;
        resolve(result);
      });
      this.model.send({ id, name, arguments: values, sample: this.sample });
    });
  }

  // A message that answers no request says that the folder has changed.
  receive(message) {
    if (!message.id) return this.catchUp();
    this.awaited.get(message.id)?.(message);
    this.awaited.delete(message.id);
  }

  // Actions run one after the other. After one fails, those behind it are dropped.
  act(action) {
    if (!this.waiting++) {
      this.failed = false;
      this.refuse("");
    }
    this.root.ariaBusy = true;
    this.queue = this.queue.then(() => this.failed || action()).catch(error => {
      this.failed = true;
      this.refuse(error.message);
    }).then(() => {
      this.waiting--;
      this.catchUp();
    });
  }

  // Called after each action, and when the folder has changed.
  catchUp() {
    requestAnimationFrame(() => this.root.ariaBusy = Boolean(this.waiting));
  }

  // ---- Buttons and keys

  addLabel(key, text, onclick) {
    const hint = key ? make("kbd", {}, key.length > 1 ? key : key.toUpperCase()) : "";
    this.part(".labels").append(make("button", { onclick }, ...text, hint));
    if (key) this.keys.set(key, onclick);
  }

  takeKeys() {
    this.root.onkeydown = event => this.pressed(event);
    // The keys stay with the widget, whatever is clicked or redrawn in it. In the notebook they would cut cells.
    this.root.onmousedown = event => {
      if (event.target.closest("select")) return;
      if (!event.target.closest("p, details")) event.preventDefault();
      this.root.focus({ preventScroll: true });
    };
  }

  pressed(event) {
    const key = keyName(event), { target } = event, onControl = target.matches("button, summary, .status");
    // Of the notebook's own keys, only those that save and run get through.
    if (!["Ctrl+s", "Ctrl+Enter", "Shift+Enter"].includes(key)) event.stopPropagation();
    if (key === "Escape") return this.leave();
    if (target.matches("select") || event.isComposing) return;
    // A browser clicks the focused button on Enter and Space, even if they are held down or modified.
    if (onControl && ["Enter", " "].includes(event.key)) return void ((event.repeat || key !== event.key) && event.preventDefault());
    if (!this.keys.has(key)) return;
    event.preventDefault();
    if (!event.repeat || key.startsWith("Arrow") && !this.waiting) this.keys.get(key)(event);
  }

  leave() {
    document.activeElement.blur();
    this.root.closest(".jp-Cell")?.focus({ preventScroll: true });
  }

  toggle(look) {
    this.part(`[data-do=${look}]`).ariaPressed = this.root.classList.toggle(look);
  }

  // ---- Nothing is recorded that was not judged

  // Note when the cell to be judged, in its present `state`, reaches the screen.
  noteShown(state) {
    if (state === this.shownState) return;
    Object.assign(this, { shownState: state, shownAt: Infinity });
    requestAnimationFrame(() => state === this.shownState && (this.shownAt = performance.now()));
  }

  // Whether a click or a key cannot have been meant for the cell that is now shown. If so, it is refused.
  isHasty(event) {
    const reason = event.detail > 1 ? "A double-click counts once."
      : this.waiting || event.timeStamp < this.shownAt ? "Not recorded: that came before this cell was shown." : "";
    if (reason) this.refuse(reason);
    return Boolean(reason);
  }

  // Say why something was not done, until the next action.
  refuse(message) {
    Object.assign(this.part(".refusal"), { textContent: message, hidden: !message });
    this.placeRefusal();
  }

  placeRefusal() {}
}

const rendering = Kind => ({
  render({ model, el }) {
    const root = make("div", { className: "rbc-review", tabIndex: 0 });
    el.append(root);
    const widget = new Kind(model, root), receive = message => widget.receive(message);
    model.on("msg:custom", receive);
    return () => model.off("msg:custom", receive);
  },
});
