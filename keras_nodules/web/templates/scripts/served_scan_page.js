// The entry point of a scan's page in the reading room.

import { installConclusionView } from "scripts/conclusion_view.js";
import { installFinishing } from "scripts/finishing.js";
import { createScanPage } from "scripts/scan_page.js";
import { ServerStore } from "scripts/server_store.js";
import { VolumeView } from "scripts/volume_view.js";

const store = new ServerStore();
const page = createScanPage(store);
const { editor, cards, selection } = page;
const getMarkers = () => [...cards.modelCards.map((card) => card.marker), ...cards.addedMarkers];
const volumeView = new VolumeView(document.getElementById("volume"), getMarkers);
selection.addEventListener("select", ({ detail: card }) => volumeView.centreOn(card.finding.position_mm));
installFinishing(page);
installConclusionView(page, volumeView);
store.load(editor);
