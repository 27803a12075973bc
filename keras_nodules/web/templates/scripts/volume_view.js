// The whole scan at its stored resolution, with zoom, panning and a sliding maximum-intensity projection (MIP).

import { createWindowFunction, selectNextOption } from "scripts/display.js";
import { bindKey } from "scripts/keyboard.js";
import { SliceCache } from "scripts/slice_cache.js";
import { SliceView } from "scripts/slice_view.js";
import { clamp, computeMidpoint } from "scripts/vectors.js";
import { computeVolumeGeometry } from "scripts/volume_geometry.js";

const PREFETCH_COUNT = 3;
const ZOOM_FACTORS = [1, 2, 4];

export class VolumeView extends SliceView {
  #zoom = 1;
  #centre = [0.5, 0.5]; // The point to show in the middle, as fractions of the image's width and height.
  #paintedKey;

  constructor(panel, getMarkers) {
    super(panel.querySelector("figure"), { getMarkers, paint: (view) => view.#update(true) });
    this.panel = panel;
    this.geometry = computeVolumeGeometry(JSON.parse(panel.dataset.planes));
    this.cache = new SliceCache(this.geometry.storedIndices, () => this.#update(false));
    const { plane, frames } = this.geometry;
    panel.querySelector("figcaption").firstChild.textContent = `${plane.name}: `;
    panel.querySelectorAll(".side").forEach((label, index) => (label.textContent = plane.sides[index]));
    this.#addControlListeners();
    this.setFrames(frames);
  }

  centreOn(position) {
    super.centreOn(position);
    this.#setCentre(position);
    this.#applyZoom();
  }

  pan(deltaX, deltaY) {
    if (this.#zoom === 1) return false;
    const { width, height } = this.viewport.getBoundingClientRect();
    const [x, y] = this.#getClampedCentre();
    this.#centre = [x - deltaX / width / this.#zoom, y - deltaY / height / this.#zoom];
    this.#applyZoom();
    return true;
  }

  // In a MIP, the points get the depth of the brightest voxel behind their midpoint.
  locatePoints(points) {
    const slab = this.#listSlabIndices();
    if (!slab.every((index) => this.cache.get(index))) return null;
    const { horizontal, vertical } = this.geometry;
    const [column, row] = computeMidpoint(points[0], points.at(-1)).map((offset, axis) => {
      const { length, count } = axis ? vertical : horizontal;
      return clamp(Math.floor((offset / length) * count), 0, count - 1);
    });
    const getValue = (index) => this.cache.get(index)[this.#getPixelOffset(column, row)];
    const brightestIndex = slab.reduce((best, index) => (getValue(index) > getValue(best) ? index : best));
    return points.map(([x, y]) => this.toWorld(x, y, brightestIndex));
  }

  #addControlListeners() {
    const slabSelect = document.getElementById("slab");
    const zoomButton = document.getElementById("zoom");
    slabSelect.addEventListener("change", () => {
      this.slabMm = Number(slabSelect.value);
      this.goToSlice(this.index);
    });
    zoomButton.addEventListener("click", () => {
      this.#zoom = ZOOM_FACTORS[(ZOOM_FACTORS.indexOf(this.#zoom) + 1) % ZOOM_FACTORS.length];
      this.#applyZoom();
    });
    // A click sets the target of the next zoom, but does not move the image.
    this.figure.addEventListener("pick", ({ detail }) => this.#zoom === 1 && this.#setCentre(detail.position));
    bindKey("s", () => this.slider.focus());
    bindKey("z", () => zoomButton.click());
    bindKey("i", () => selectNextOption(slabSelect));
  }

  #setCentre(position) {
    const [x, y] = this.toViewCoordinates(position);
    this.#centre = [x / this.frames.width, y / this.frames.height];
  }

  #getClampedCentre() {
    return this.#centre.map((fraction) => clamp(fraction, 0.5 / this.#zoom, 1 - 0.5 / this.#zoom));
  }

  #applyZoom() {
    const translation = this.#getClampedCentre().map((fraction) => `${100 * this.#zoom * (0.5 - fraction)}%`);
    this.viewport.style.setProperty("--zoom", this.#zoom);
    this.viewport.querySelector(".stage").style.translate = translation.join(" ");
    this.panel.classList.toggle("zoomed", this.#zoom > 1);
  }

  // Returns the slices within half the slab's thickness, nearest first.
  #listSlabIndices() {
    const { depths } = this.geometry;
    const getDistance = (index) => Math.abs(depths[index] - depths[this.index]);
    return [...depths.keys()].filter((index) => getDistance(index) <= this.slabMm / 2).sort((a, b) => getDistance(a) - getDistance(b));
  }

  #getPixelOffset(column, row) {
    const { horizontal, vertical } = this.geometry;
    return vertical.offset + row * vertical.stride + horizontal.offset + column * horizontal.stride;
  }

  // The canvas is blank until all its slices have arrived, so it never shows a slice other than the caption's.
  #update(isForced) {
    const slab = this.#listSlabIndices();
    const [first, last] = [Math.min(...slab), Math.max(...slab)];
    const neighbours = Array.from({ length: PREFETCH_COUNT }, (_, index) => [last + index + 1, first - index - 1]);
    this.cache.request([...slab, ...neighbours.flat()]);
    const slices = slab.map((index) => this.cache.get(index));
    const isComplete = slices.every(Boolean);
    const { error, isUnreadable } = this.cache;
    this.panel.classList.toggle("loading", !isComplete);
    this.panel.classList.toggle("unavailable", isUnreadable);
    this.panel.querySelector(".caution").textContent = error && !isComplete ? `The scan cannot be shown: ${error.message}. Retrying.` : "";
    const key = String([slab, isComplete]);
    if (isForced || key !== this.#paintedKey) this.#paintSlices(isComplete ? slices : []);
    this.#paintedKey = key;
  }

  #paintSlices(slices) {
    const [width, height] = [this.geometry.horizontal.count, this.geometry.vertical.count];
    const canvas = Object.assign(this.figure.querySelector("canvas"), { width, height }); // This clears it.
    if (!slices.length) return;
    const maxima = slices[0].slice();
    for (const slice of slices.slice(1)) {
      for (let offset = 0; offset < maxima.length; offset++) maxima[offset] = Math.max(maxima[offset], slice[offset]);
    }
    const image = new ImageData(width, height);
    const toGrey = createWindowFunction();
    for (let row = 0, offset = 0; row < height; row++) {
      for (let column = 0; column < width; column++, offset += 4) {
        image.data[offset] = image.data[offset + 1] = image.data[offset + 2] = toGrey(maxima[this.#getPixelOffset(column, row)]);
        image.data[offset + 3] = 255;
      }
    }
    canvas.getContext("2d").putImageData(image, 0, 0);
  }
}
