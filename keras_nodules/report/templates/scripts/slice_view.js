// A stack of parallel slices in a `slice_view` of parts.html. Its figure dispatches two bubbling events:
// `pick` for a click, with { view, position }, and `draw` for a drag while a tool is on, with { view, endpoints, isFinal }.

import { onWindowChange } from "scripts/display.js";
import { bindKey, releaseFocus } from "scripts/keyboard.js";
import { traceContour } from "scripts/masks.js";
import { drawMarker, drawRuler, getRingRadius } from "scripts/overlay.js";
import { clamp, cross, dot, findNearestSlice, subtract } from "scripts/vectors.js";

const WHEEL_PIXELS = 40; // One wheel notch exceeds this, and moves one slice. A trackpad sends many smaller deltas.
const TOUCH_PIXELS = 10;
const MIN_DRAG_PIXELS = 4;

const views = new Set();
let rulerEndpoints = null;

export function renderOverlays() {
  for (const view of views) view.renderOverlay();
}

// Shows a line between two positions in every view that contains it. null removes it.
export function showRuler(endpoints) {
  rulerEndpoints = endpoints;
  renderOverlays();
}

export class SliceView {
  slabMm = 0;
  labelScale = 1;
  #contours = new Map();
  #visibleMarkers = [];
  #scrollOffset = 0;

  // `getMarkers` returns the markers to draw, `paint` draws the current slice, and `linkedViews` scroll with this one.
  constructor(figure, { getMarkers, paint = () => {}, linkedViews = [] }) {
    Object.assign(this, { figure, getMarkers, paint, linkedViews });
    this.svg = figure.querySelector("svg");
    this.slider = figure.querySelector("input[type=range]");
    this.viewport = figure.querySelector(".viewport");
    this.#addPointerListeners();
    if (this.slider) this.#addScrollListeners();
  }

  // `frames` is the geometry from Plane.compute_frames in report/images.py.
  setFrames(frames) {
    Object.assign(this, { frames, normal: cross(frames.right, frames.down), startIndex: frames.start ?? 0 });
    this.svg.setAttribute("viewBox", `0 0 ${frames.width} ${frames.height}`);
    this.viewport.style.setProperty("--aspect-ratio", frames.width / frames.height);
    this.viewport.style.setProperty("--width-mm", frames.width);
    if (this.slider) this.slider.max = frames.origins.length - 1;
    views.add(this);
    this.#showSlice(this.startIndex);
  }

  dispose() {
    views.delete(this);
  }

  goToSlice(index) {
    const offset = index - this.startIndex;
    for (const view of new Set([this, ...this.linkedViews])) view.#showSlice(view.startIndex + offset);
  }

  // Makes the slice through `position` the one that `recentre` returns to, and shows it.
  centreOn(position) {
    this.startIndex = findNearestSlice(this.frames.origins, this.normal, position);
    this.recentre();
  }

  recentre() {
    this.goToSlice(this.startIndex);
  }

  // Returns `position` as [right, down, depth] in millimetres from the top left corner of the current slice.
  toViewCoordinates(position) {
    const offset = subtract(position, this.frames.origins[this.index]);
    return [this.frames.right, this.frames.down, this.normal].map((direction) => dot(offset, direction));
  }

  toWorld(x, y, index = this.index) {
    const { origins, right, down } = this.frames;
    return origins[index].map((value, axis) => value + x * right[axis] + y * down[axis]);
  }

  // Converts points (x, y) of the image to positions. Returns null if the image cannot be used.
  locatePoints(points) {
    return points.map(([x, y]) => this.toWorld(x, y));
  }

  // Moves the image by a distance in pixels. Returns false if it cannot be panned.
  pan() {
    return false;
  }

  // Returns the drawn marker whose ring contains `position`, and whose centre is nearest relative to its radius.
  findMarker(position) {
    const getRelativeDistance = (marker) => {
      const [x, y] = subtract(this.toViewCoordinates(marker.position_mm), this.toViewCoordinates(position));
      return Math.hypot(x, y) / (getRingRadius(marker) + 1);
    };
    const markers = this.#visibleMarkers.filter((marker) => getRelativeDistance(marker) <= 1);
    return markers.sort((a, b) => getRelativeDistance(a) - getRelativeDistance(b))[0];
  }

  getContour(mask) {
    if (!this.#contours.has(mask)) this.#contours.set(mask, traceContour(mask, this));
    return this.#contours.get(mask);
  }

  renderOverlay() {
    const markers = this.getMarkers();
    const elements = markers.map((marker) => drawMarker(marker, this));
    this.#visibleMarkers = markers.filter((_, index) => elements[index].length);
    this.svg.replaceChildren(...elements.flat(), ...(rulerEndpoints ? drawRuler(rulerEndpoints, this) : []));
  }

  #showSlice(index) {
    this.index = clamp(index, 0, this.frames.origins.length - 1);
    this.#contours.clear();
    if (this.slider) {
      this.slider.value = this.index;
      this.slider.ariaValueText = this.figure.querySelector("output").value = this.frames.captions[this.index];
    }
    this.paint(this);
    this.renderOverlay();
  }

  #hasFocus() {
    return this.figure.contains(document.activeElement);
  }

  #scrollByPixels(pixels, pixelsPerSlice) {
    this.#scrollOffset = Math.sign(pixels) === -Math.sign(this.#scrollOffset) ? pixels : this.#scrollOffset + pixels;
    if (Math.abs(this.#scrollOffset) < pixelsPerSlice) return;
    this.goToSlice(this.index - Math.sign(this.#scrollOffset));
    this.#scrollOffset = 0;
  }

  #locateEvents(...events) {
    const { left, top, width, height } = this.svg.parentElement.getBoundingClientRect();
    const toPoint = ({ clientX, clientY }) => [
      clamp((clientX - left) / width, 0, 1) * this.frames.width,
      clamp((clientY - top) / height, 0, 1) * this.frames.height,
    ];
    return this.locatePoints(events.map(toPoint));
  }

  #dispatch(type, detail) {
    this.figure.dispatchEvent(new CustomEvent(type, { bubbles: true, detail: { view: this, ...detail } }));
  }

  #addPointerListeners() {
    const { viewport } = this;
    let downEvent, lastEvent, isDragging;
    const isToolOn = () => Boolean(document.body.dataset.tool);
    const dispatchDraw = (event, isFinal) => {
      const endpoints = this.#locateEvents(downEvent, event);
      if (endpoints) this.#dispatch("draw", { endpoints, isFinal });
    };
    viewport.addEventListener("mousedown", (event) => event.preventDefault()); // Keeps the focus on the slider.
    viewport.addEventListener("pointerdown", (event) => {
      [downEvent, lastEvent, isDragging] = [event, event, false];
      viewport.setPointerCapture(event.pointerId);
    });
    viewport.addEventListener("pointermove", (event) => {
      if (!viewport.hasPointerCapture(event.pointerId)) return;
      isDragging ||= Math.hypot(event.x - downEvent.x, event.y - downEvent.y) >= MIN_DRAG_PIXELS;
      if (!isDragging) return;
      const [deltaX, deltaY] = [event.x - lastEvent.x, event.y - lastEvent.y];
      lastEvent = event;
      if (isToolOn()) return dispatchDraw(event, false);
      if (this.pan(deltaX, deltaY)) return;
      if (event.pointerType !== "mouse" && this.#hasFocus()) this.#scrollByPixels(deltaY, TOUCH_PIXELS);
    });
    viewport.addEventListener("pointerup", (event) => {
      if (!isDragging || !isToolOn()) return;
      this.slider?.focus({ preventScroll: true });
      dispatchDraw(event, true);
    });
    viewport.addEventListener("click", (event) => {
      if (isDragging) return;
      this.slider?.focus({ preventScroll: true });
      const positions = this.#locateEvents(event);
      if (positions) this.#dispatch("pick", { position: positions[0] });
    });
  }

  // The wheel scrolls the page until the view has focus.
  #addScrollListeners() {
    const { figure, slider } = this;
    const handleWheel = (event) => {
      if (!this.#hasFocus() || event.ctrlKey) return;
      event.preventDefault();
      this.#scrollByPixels(event.deltaY * (event.deltaMode ? WHEEL_PIXELS : 1), WHEEL_PIXELS);
    };
    this.viewport.addEventListener("wheel", handleWheel, { passive: false });
    slider.addEventListener("input", () => this.goToSlice(slider.valueAsNumber));
    figure.querySelector(".recentre").addEventListener("click", () => this.recentre());
    figure.addEventListener("keydown", ({ key }) => key === "Escape" && releaseFocus(slider));
  }
}

onWindowChange(() => views.forEach((view) => view.paint(view)));
bindKey("c", () => {
  const scope = document.activeElement.closest("section") ?? document;
  for (const view of views) if (view.slider && scope.contains(view.figure)) view.recentre();
});
