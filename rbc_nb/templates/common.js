// What the report and the widgets share. It goes in front of report.js, sample.js and widget.js.
"use strict";
const TILE_CELLS = 1.9;

function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function draw(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

// The middle of an outline's box, and its highest point.
function box(outline) {
  const [xs, ys] = [0, 1].map(axis => outline.filter((_, place) => place % 2 === axis));
  const middle = values => (Math.min(...values) + Math.max(...values) + 1) / 2;
  return { x: middle(xs), y: middle(ys), top: { x: xs[ys.indexOf(Math.min(...ys))], y: Math.min(...ys) } };
}

const pixelsApart = (one, other) => Math.hypot(one.clientX - other.clientX, one.clientY - other.clientY);
const number = value => value.toLocaleString("en");
const pictureName = (name, quality) => quality === "ok" ? name : `${name} (left out: ${quality})`;
const drawPicture = (href, { width, height }) => draw("image", { href, width, height, preserveAspectRatio: "none" });

function drawChosen({ x, y }, diameter) {
  const side = TILE_CELLS * diameter;
  return draw("rect", { class: "chosen", x: x - side / 2, y: y - side / 2, width: side, height: side });
}

// A picture in an <svg>, to be zoomed and moved. A subclass has look(x, y, zoom), which calls frame, and mostZoom().
class Zoomable {
  constructor(svg, clicked = () => {}) {
    this.svg = svg;
    svg.onwheel = event => {
      if (!event.ctrlKey && !event.metaKey) return;
      event.preventDefault();
      this.zoomBy(Math.exp(-Math.max(-40, Math.min(40, event.deltaY)) / 100), this.under(event));
    };
    const pointers = new Map(); // where each finger or the mouse last was
    let pressed;
    svg.onpointerdown = down => {
      if (down.button || !this.view) return;
      pointers.set(down.pointerId, down);
      pressed = pointers.size === 1 ? { down, target: down.target } : null;
      svg.setPointerCapture(down.pointerId);
    };
    svg.onpointermove = move => {
      if (!pointers.has(move.pointerId) || (pressed && pixelsApart(move, pressed.down) <= 4)) return;
      pressed = null;
      this.drag(pointers.get(move.pointerId), move, [...pointers.values()].find(other => other.pointerId !== move.pointerId));
      pointers.set(move.pointerId, move);
    };
    svg.onpointerup = up => void (pointers.delete(up.pointerId) && pressed && clicked(pressed.target));
    svg.onpointercancel = svg.onlostpointercapture = ({ pointerId }) => void pointers.delete(pointerId);
    this.zooms = { in: () => this.zoomBy(1.6), out: () => this.zoomBy(1 / 1.6), fit: () => this.zoomBy(0) };
  }

  under(event) {
    return new DOMPoint(event.clientX, event.clientY).matrixTransform(this.svg.getScreenCTM().inverse());
  }

  // One pointer moves the picture. With an `other` on it, the two zoom.
  drag(from, to, other) {
    if (other) return this.zoomBy(pixelsApart(to, other) / (pixelsApart(from, other) || 1), this.under(other));
    const [before, after] = [this.under(from), this.under(to)];
    this.look(this.view.x + before.x - after.x, this.view.y + before.y - after.y, this.view.zoom);
  }

  // Show a part of a picture, as near to (x, y) as its edges allow.
  frame({ width, height }, { x, y, zoom, across, down }) {
    const within = (middle, part, whole) => part >= whole ? whole / 2 : Math.max(part / 2, Math.min(whole - part / 2, middle));
    this.view = { x: within(x, across, width), y: within(y, down, height), zoom, across };
    this.svg.setAttribute("viewBox", [this.view.x - across / 2, this.view.y - down / 2, across, down].join(" "));
    this.svg.style.touchAction = zoom > 1 ? "none" : "pan-y"; // a finger scrolls the page only while the picture is whole
  }

  zoomBy(factor, fixed = this.view) {
    const { x, y, zoom } = this.view, next = Math.max(1, Math.min(this.mostZoom(), zoom * factor));
    this.look(fixed.x + (x - fixed.x) * zoom / next, fixed.y + (y - fixed.y) * zoom / next, next);
  }
}
