// The card that the shortcuts apply to. It follows the focus and the scroll position, so it is the one in view.

const MIN_VISIBLE_FRACTION = 0.3;

const isFolded = ({ section }) => Boolean(section.closest("details:not([open])"));

export class Selection extends EventTarget {
  #card;
  #scrollY = scrollY; // At the time of the last selection.

  constructor(cards) {
    super();
    this.cards = cards;
    addEventListener("scroll", () => this.#followScroll());
    document.addEventListener("focusin", ({ target }) => {
      if (target.closest("#results")) this.select(cards.findByElement(target));
    });
    // A link to a finding must unfold it first.
    document.addEventListener("click", ({ target }) => {
      const card = cards.all.find(({ section }) => target.closest(`a[href="#${section.id}"]`));
      if (card) this.focus(card);
    });
  }

  // Returns the selected card, or else the one in view, if any.
  getCard() {
    this.#followScroll();
    if (!this.#card?.section.isConnected || isFolded(this.#card)) this.select(this.#findVisibleCard());
    return this.#card;
  }

  // Dispatches `select` with the card, unless `isSilent` is set.
  select(card, { isSilent = false } = {}) {
    this.#scrollY = scrollY;
    if (card === this.#card) return;
    const previousSection = this.#card?.section;
    this.#card = card;
    previousSection?.classList.remove("current");
    card?.section.classList.add("current");
    if (previousSection?.contains(document.activeElement)) document.activeElement.blur();
    if (card && !isSilent) this.dispatchEvent(new CustomEvent("select", { detail: card }));
  }

  // Scrolls to `card` and focuses it. Without a card, it goes to the end of the reading.
  focus(card) {
    const section = card?.section ?? document.getElementById("reading");
    unfold(section);
    section.scrollIntoView();
    section.focus({ preventScroll: true });
    this.select(card);
  }

  // Selects `card` after a click in `view`. A view outside the cards keeps its focus and its slice.
  selectFromView(card, view) {
    const parentCard = view && this.cards.findByElement(view.figure);
    if (parentCard === card) return this.select(card);
    if (!view || parentCard) return this.focus(card);
    unfold(card.section);
    if (getComputedStyle(view.figure.parentElement).position === "sticky") card.section.scrollIntoView();
    this.select(card, { isSilent: true });
  }

  // Moves by `step` among the unfolded cards.
  move(step) {
    this.#followScroll();
    const cards = this.cards.all.filter((card) => !isFolded(card));
    const index = cards.indexOf(this.#card);
    this.focus(index < 0 ? cards.at(Math.min(step, 0)) : cards[Math.max(index + step, 0)]);
  }

  #followScroll() {
    if (scrollY !== this.#scrollY) this.select(this.#findVisibleCard());
  }

  // Among the cards that are most completely visible, prefers the selected one, and then the first.
  #findVisibleCard() {
    const viewportTop = document.getElementById("display").getBoundingClientRect().bottom;
    const cards = this.cards.all.filter((card) => !isFolded(card));
    const fractions = cards.map(({ section }) => {
      const { top, bottom, height } = section.getBoundingClientRect();
      return (Math.min(bottom, innerHeight) - Math.max(top, viewportTop)) / Math.min(height, innerHeight - viewportTop);
    });
    const minFraction = Math.max(Math.max(...fractions) - 0.1, MIN_VISIBLE_FRACTION);
    const visibleCards = cards.filter((_, index) => fractions[index] >= minFraction);
    return visibleCards.includes(this.#card) ? this.#card : visibleCards[0];
  }
}

function unfold(section) {
  section.closest("details")?.toggleAttribute("open", true);
}
