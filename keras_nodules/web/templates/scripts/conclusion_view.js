// Shows what finishing reveals: the reader's category and report, the other readers' decisions, and the disagreements.

import { formatDecision, formatMeasurements, formatSize, getFinding, matchAnnotations, modelFindings } from "scripts/annotations.js";
import { formatPosition } from "scripts/scan_metadata.js";

const NO_CONCLUSION = { summary_html: "", report_html: "", others: [], disagreements: [] };

function createElement(name, ...children) {
  const element = document.createElement(name);
  element.append(...children);
  return element;
}

function formatOtherDecision(reader, annotation) {
  return `${reader}: ${formatDecision(annotation)}${annotation.finding ? `, corrected to ${formatMeasurements(annotation.finding)}` : ""}`;
}

export function installConclusionView({ editor, cards }, volumeView) {
  let shownConclusion = NO_CONCLUSION;

  function createAdditionItem({ reader, finding }) {
    const button = createElement("button", "Show");
    button.className = "control";
    button.addEventListener("click", () => {
      volumeView.centreOn(finding.position_mm);
      volumeView.slider.focus();
    });
    return createElement("li", `${reader} added a nodule, ${formatSize(finding)}, at ${formatPosition(finding.position_mm)} `, button);
  }

  function renderOtherReaders({ others, disagreements }) {
    const readings = others.map(({ reader, marks }) => ({ reader, marks: matchAnnotations(marks) }));
    const additions = readings.flatMap(({ reader, marks }) => {
      const added = marks.slice(modelFindings.length).filter(({ verdict }) => verdict === "accepted");
      return added.map((annotation) => ({ reader, finding: getFinding(annotation) }));
    });
    for (const card of cards.modelCards) {
      const lines = readings.map(({ reader, marks }) => formatOtherDecision(reader, marks[card.index]));
      card.section.querySelector(".other-readers").textContent = lines.join("\n");
    }
    const count = disagreements.length;
    const heading = `Also finished: ${others.map(({ reader }) => reader).join(", ")}. ${count || "No"} disagreement${count > 1 ? "s" : ""}.`;
    const items = others.length ? [createElement("li", heading), ...additions.map(createAdditionItem)] : [];
    document.getElementById("other-readers").replaceChildren(...items);
    cards.otherReaderMarkers = additions.map(({ reader, finding: { position_mm, diameter_mm } }) => {
      return { position_mm, diameter_mm, label: reader, className: "other" };
    });
    cards.renderMarkers();
  }

  function markDisagreements({ disagreements }) {
    for (const { index, modelFinding, annotation, section, row } of cards.all) {
      const isDisputed = disagreements.some(({ finding_index, position_mm }) => {
        return modelFinding ? finding_index === index : String(position_mm) === String(annotation.position_mm);
      });
      for (const element of [section, row]) element.classList.toggle("disputed", isDisputed);
    }
  }

  editor.onChange((reading) => {
    const conclusion = (reading.finished && reading.conclusion) || NO_CONCLUSION;
    if (conclusion === shownConclusion) return;
    shownConclusion = conclusion;
    // The server has rendered and escaped both fragments.
    document.getElementById("reader-conclusion").innerHTML = conclusion.summary_html;
    document.getElementById("report").innerHTML = conclusion.report_html;
    renderOtherReaders(conclusion);
    markDisagreements(conclusion);
    if (conclusion.report_html && document.activeElement.id === "finish") document.getElementById("finishing").scrollIntoView();
  });
}
