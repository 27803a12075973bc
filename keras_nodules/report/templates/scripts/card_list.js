// Keeps one card for each annotation of the reading, and draws the added ones in every image.

import { modelFindings } from "scripts/annotations.js";
import { Card } from "scripts/card.js";
import { createSvgElement, drawLabel, getRingRadius } from "scripts/overlay.js";
import { renderOverlays } from "scripts/slice_view.js";
import { dot, subtract } from "scripts/vectors.js";

const cloneTemplate = (id) => document.importNode(document.getElementById(id).content.firstElementChild, true);

export class CardList {
  addedCards = [];
  otherReaderMarkers = [];

  constructor(editor) {
    this.editor = editor;
    this.modelCards = modelFindings.map((_, index) => {
      const [section, row] = ["finding", "row"].map((prefix) => document.getElementById(`${prefix}-${index + 1}`));
      return new Card(section, row, index, () => this.addedMarkers);
    });
    editor.onChange((reading) => this.#render(reading));
  }

  get all() {
    return [...this.modelCards, ...this.addedCards];
  }

  get addedMarkers() {
    return [...this.addedCards.map((card) => card.marker), ...this.otherReaderMarkers];
  }

  findByElement(element) {
    return this.all.find((card) => card.section.contains(element));
  }

  findByAnnotation(annotation) {
    return this.all.find((card) => card.annotation === annotation);
  }

  renderMarkers() {
    renderOverlays();
    for (const layer of document.querySelectorAll(".overview .added-markers")) {
      const frames = JSON.parse(layer.dataset.frames);
      layer.replaceChildren(...this.addedMarkers.map((marker) => drawOverviewMarker(marker, frames)));
    }
  }

  #render({ marks, categories = [] }) {
    const { store, measuring } = this.editor;
    for (const card of this.addedCards) if (!marks.includes(card.annotation)) card.dispose();
    this.addedCards = marks.slice(modelFindings.length).map((annotation, offset) => {
      return this.findByAnnotation(annotation) ?? this.#createAddedCard(offset);
    });
    this.all.forEach((card, index) => {
      const annotation = marks[index];
      const category = categories.find(({ position_mm }) => String(position_mm) === String(annotation.position_mm))?.lung_rads;
      card.render(annotation, index, { category, isMeasuring: measuring.has(annotation), store });
    });
    this.renderMarkers();
  }

  #createAddedCard(offset) {
    const [section, row] = [["added", "added-template"], ["added-rows", "added-row-template"]].map(([parentId, templateId]) => {
      const parent = document.getElementById(parentId);
      return parent.insertBefore(cloneTemplate(templateId), parent.children[offset] ?? null);
    });
    return new Card(section, row, modelFindings.length + offset, () => this.addedMarkers);
  }
}

function drawOverviewMarker(marker, frames) {
  const offset = subtract(marker.position_mm, frames.origins[0]);
  const [x, y, radius] = [dot(offset, frames.right), dot(offset, frames.down), getRingRadius(marker)];
  const ring = createSvgElement("circle", { cx: x, cy: y, r: radius, class: `ring ${marker.className}` });
  const label = drawLabel(marker.label, x, y - radius - frames.width / 30, marker.className, { frames, labelScale: 1.5 });
  return createSvgElement("a", { href: `#${marker.card?.section.id ?? "reading"}`, tabindex: -1 }, ring, label);
}
