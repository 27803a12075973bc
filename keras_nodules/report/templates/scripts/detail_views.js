// The orthogonal views of a patch, from serialize_patch in report/images.py.

import { createWindowFunction } from "scripts/display.js";
import { SliceView } from "scripts/slice_view.js";

const ATTENTION_COLOUR = [255, 120, 0];
const ATTENTION_OPACITY = 0.65;

const linkedViewGroups = new Map();
const decodeBase64 = (base64) => Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));

// Decodes the arrays of a serialized patch in place, and returns it.
export function decodePatch(patch) {
  patch.voxels = decodeBase64(patch.voxels);
  patch.attention &&= decodeBase64(patch.attention);
  if (patch.geometry.mask) patch.geometry.mask.voxels = decodeBase64(patch.geometry.mask.voxels);
  return patch;
}

export const readEmbeddedPatch = (container) => decodePatch(JSON.parse(container.querySelector("script").textContent));

export class DetailViews {
  // `container` is a `detail_views` of parts.html.
  constructor(container, getMarkers) {
    const attentionCanvases = container.closest("section").querySelectorAll(".attention canvas");
    this.views = [...container.querySelectorAll(".plane")].map((figure) => {
      const axis = Number(figure.dataset.axis);
      const paint = ({ index }) => {
        paintSlice(figure.querySelector("canvas"), this.patch, axis, index, false);
        if (attentionCanvases[axis]) paintSlice(attentionCanvases[axis], this.patch, axis, index, true);
      };
      const groupKey = container.dataset.linkGroup && `${axis} ${container.dataset.linkGroup}`;
      const linkedViews = linkedViewGroups.get(groupKey) ?? [];
      if (groupKey) linkedViewGroups.set(groupKey, linkedViews);
      const view = new SliceView(figure, { getMarkers, paint, linkedViews });
      view.labelScale = 2;
      linkedViews.push(view);
      return view;
    });
  }

  setPatch(patch) {
    this.patch = patch;
    for (const view of this.views) view.setFrames(patch.planes[view.figure.dataset.axis]);
  }
}

function getAttention(patch, voxel) {
  const cellCount = Math.round(Math.cbrt(patch.attention.length));
  const margin = (patch.size - patch.attentionSize) / 2;
  const [z, y, x] = voxel.map((index) => Math.floor(((index - margin) * cellCount) / patch.attentionSize));
  const isInside = Math.min(z, y, x) >= 0 && Math.max(z, y, x) < cellCount;
  return isInside ? patch.attention[(z * cellCount + y) * cellCount + x] / 255 : 0;
}

function paintSlice(canvas, patch, axis, slice, withAttention) {
  const size = (canvas.width = canvas.height = patch.size);
  const image = new ImageData(size, size);
  const toGrey = createWindowFunction();
  for (let row = 0; row < size; row++) {
    for (let column = 0; column < size; column++) {
      const voxel = [patch.planes[axis].isFlipped ? size - 1 - row : row, column].toSpliced(axis, 0, slice);
      const grey = toGrey(patch.intercept + patch.slope * patch.voxels[(voxel[0] * size + voxel[1]) * size + voxel[2]]);
      const tint = withAttention && patch.attention ? ATTENTION_OPACITY * getAttention(patch, voxel) : 0;
      const colour = ATTENTION_COLOUR.map((channel) => grey + tint * (channel - grey));
      image.data.set([...colour, 255], 4 * (row * size + column));
    }
  }
  canvas.getContext("2d").putImageData(image, 0, 0);
}
