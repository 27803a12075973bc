// The section and the table row of one annotation: a finding of the model, or a nodule that the reader added.

import { formatDecision, formatMeasurements, formatSite, formatSize, getFinding, MATCH_DISTANCE_MM, modelFindings } from "scripts/annotations.js";
import { DetailViews, readEmbeddedPatch } from "scripts/detail_views.js";
import { isInsideMask } from "scripts/masks.js";
import { formatPosition, getSliceLabel } from "scripts/scan_metadata.js";
import { renderOverlays, SliceView } from "scripts/slice_view.js";
import { computeDistance } from "scripts/vectors.js";

const joinText = (...parts) => parts.filter(Boolean).join(", ");
const isSamePosition = (a, b) => String(a.position_mm) === String(b.position_mm);

export class Card {
  #patchKey = "";
  #isPatchCurrent = true;

  // `getOtherMarkers` returns the markers that the card's images show besides its own.
  constructor(section, row, index, getOtherMarkers) {
    Object.assign(this, { section, row, index, modelFinding: modelFindings[index], finding: modelFindings[index] });
    const getMarkers = () => [{ ...this.marker, isPinned: true }, ...getOtherMarkers().filter(({ card }) => card !== this)];
    this.detailViews = new DetailViews(section.querySelector(".detail-views"), getMarkers);
    if (!this.modelFinding) return;
    this.embeddedPatch = readEmbeddedPatch(section.querySelector(".detail-views"));
    this.detailViews.setPatch(this.embeddedPatch);
    const staticSlice = section.querySelector(".static-slice");
    new SliceView(staticSlice, { getMarkers }).setFrames(JSON.parse(staticSlice.dataset.frames));
  }

  get label() {
    return this.modelFinding ? `${this.index + 1}` : `+${this.index - modelFindings.length + 1}`;
  }

  get marker() {
    const { position_mm, diameter_mm } = this.finding;
    const mask = this.finding.mask && this.#isPatchCurrent ? this.detailViews.patch.geometry.mask : null;
    return { position_mm, diameter_mm, mask, label: this.label, className: this.modelFinding ? "" : "added", card: this };
  }

  // Tests whether `position` is inside the outline, or so near the centre that it would be matched to this finding.
  contains(position) {
    const { position_mm, diameter_mm, mask } = this.marker;
    const distance = computeDistance(position_mm, position);
    return distance <= MATCH_DISTANCE_MM || (mask ? isInsideMask(mask, position) : distance <= diameter_mm / 2);
  }

  // `category` is the annotation's Lung-RADS category, if the store computes one.
  render(annotation, index, { category, isMeasuring, store }) {
    Object.assign(this, { annotation, index, finding: getFinding(annotation, index) });
    for (const button of this.section.querySelectorAll("[aria-pressed]")) {
      button.ariaPressed = String(annotation[button.name]) === button.value;
    }
    const correction = this.modelFinding && annotation.finding && `corrected to ${formatMeasurements(annotation.finding)}`;
    const categoryText = category && `Lung-RADS ${category}`;
    const decision = joinText(formatDecision(annotation), correction, correction && categoryText);
    this.row.querySelector(".decision-text").textContent = decision;
    this.section.querySelector(".decision-text").textContent = `Your decision: ${decision}`;
    this.section.querySelector(".correction-status").value = isMeasuring ? "Measuring…" : joinText(correction, annotation.finding && categoryText);
    this.#renderFields();
    if (!this.modelFinding) this.#renderAdded(category);
    this.#loadPatch(store);
  }

  dispose() {
    for (const view of this.detailViews.views) view.dispose();
    this.#patchKey = null;
    this.section.remove();
    this.row.remove();
  }

  #renderFields() {
    const { diameter_mm, long_mm, short_mm, core_mm, type } = this.finding;
    const fields = this.section.querySelector(".correction-controls").elements;
    for (const [name, value] of Object.entries({ long_mm: long_mm ?? diameter_mm, short_mm, core_mm })) {
      fields[name].dataset.savedValue = value ? Number(value.toFixed(1)) : "";
      if (fields[name] !== document.activeElement) fields[name].value = fields[name].dataset.savedValue;
    }
    fields.type.value = type ?? "";
    fields.type.disabled = fields.short_mm.disabled = !diameter_mm;
    fields.core_mm.parentElement.hidden = type !== "part-solid";
    fields.reset.hidden = !(this.modelFinding && this.annotation.finding);
  }

  #renderAdded(category) {
    const { finding, label, section, row } = this;
    const location = joinText(formatSite(finding), getSliceLabel(finding.position_mm));
    const description = [finding.type, finding.kind ?? "nodule"].filter(Boolean).join(" ");
    section.id = `added-${label.slice(1)}`;
    section.querySelector("h2").textContent = `Finding ${label}: ${joinText(description, formatSize(finding), location)}`;
    section.querySelector(".measurements").textContent = joinText(
      formatPosition(finding.position_mm),
      finding.volume_mm3 && `${finding.volume_mm3.toFixed(0)} mm³`,
      finding.density_hu && `${finding.density_hu.toFixed(0)} HU`,
    );
    Object.assign(row.querySelector("a"), { href: `#${section.id}`, textContent: label });
    [location, formatSize(finding), finding.type, category, finding.malignancy?.toFixed(2)].forEach((text, column) => {
      row.cells[column + 1].textContent = text ?? "–";
    });
  }

  // The embedded patch serves until the finding has been segmented again.
  async #loadPatch(store) {
    const { finding, modelFinding, section } = this;
    const isEmbedded = modelFinding && isSamePosition(finding, modelFinding) && [undefined, modelFinding.mask?.bits].includes(finding.mask?.bits);
    const key = isEmbedded ? "" : JSON.stringify([finding.position_mm, finding.diameter_mm, finding.mask?.bits]);
    if (key === this.#patchKey) return;
    [this.#patchKey, this.#isPatchCurrent] = [key, false];
    const status = section.querySelector(".patch-status");
    status.textContent = this.detailViews.patch ? "" : "Loading the detail views…";
    try {
      const patch = isEmbedded ? this.embeddedPatch : await store.loadPatch(finding);
      if (key !== this.#patchKey) return;
      [this.#isPatchCurrent, status.textContent, section.querySelector(".planes").hidden] = [true, "", false];
      this.detailViews.setPatch(patch);
      for (const view of this.detailViews.views) view.centreOn(finding.position_mm);
      renderOverlays();
    } catch (error) {
      if (key === this.#patchKey) status.textContent = `The detail views cannot be shown: ${error.message}.`;
    }
  }
}
