// The entry point of a comparison's page.

import { DetailViews, readEmbeddedPatch } from "scripts/detail_views.js";
import "scripts/reader_name.js";

for (const container of document.querySelectorAll(".detail-views")) {
  const patch = readEmbeddedPatch(container);
  new DetailViews(container, () => [{ ...patch.geometry, isPinned: true }]).setPatch(patch);
}
