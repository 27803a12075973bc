// Fetches the scan's stored slices one at a time, always the one that is needed next, and retries after a failure.

import { sendRequest } from "scripts/api.js";

const CACHE_SIZE = 160;
const RETRY_DELAY_MS = 2000;
const UNREADABLE_RETRY_DELAY_MS = 15000;

export class SliceCache {
  error = null;
  #slices = new Map();
  #requestedIndices = [];
  #isFetching = false;

  // `onChange` is called when a slice has arrived, or a request has failed.
  constructor(storedIndices, onChange) {
    Object.assign(this, { storedIndices, onChange });
  }

  // Whether the server cannot read the scan's files, as opposed to being unreachable.
  get isUnreadable() {
    return this.error?.status === 422 && !this.#slices.size;
  }

  // Returns the HU of a slice in stored order, or undefined if it has not arrived.
  get(index) {
    return this.#slices.get(index);
  }

  // Replaces the slices to fetch. `indices` are in order of priority.
  async request(indices) {
    this.#requestedIndices = indices.filter((index) => index in this.storedIndices);
    if (this.#isFetching) return;
    this.#isFetching = true;
    for (let index; (index = this.#requestedIndices.find((item) => !this.#slices.has(item))) !== undefined; ) {
      this.error = await this.#fetch(index).then(() => null, (error) => error);
      this.onChange();
      const delay = this.isUnreadable ? UNREADABLE_RETRY_DELAY_MS : RETRY_DELAY_MS;
      if (this.error) await new Promise((resolve) => setTimeout(resolve, delay));
    }
    this.#isFetching = false;
  }

  async #fetch(index) {
    const response = await sendRequest(`${location.pathname}/slices/${this.storedIndices[index]}/of/${this.storedIndices.length}`);
    this.#slices.set(index, new Int16Array(await response.arrayBuffer()));
    if (this.#slices.size > CACHE_SIZE) this.#slices.delete(this.#slices.keys().find((key) => !this.#requestedIndices.includes(key)));
  }
}
