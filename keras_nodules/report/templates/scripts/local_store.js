// JSON values in the browser's storage, which can be disabled or full.

const PREFIX = "keras_nodules/1/";

const createStore = (storageName) => ({
  get(key) {
    try {
      return JSON.parse(window[storageName].getItem(PREFIX + key));
    } catch {
      return null;
    }
  },

  // Returns false if the value was not stored.
  set(key, value) {
    try {
      window[storageName].setItem(PREFIX + key, JSON.stringify(value));
      return true;
    } catch {
      return false;
    }
  },

  // Calls `listener` when another tab changes the key that `getKey` returns.
  onChange(getKey, listener) {
    addEventListener("storage", ({ key }) => key === PREFIX + getKey() && listener());
  },
});

export const localStore = createStore("localStorage");
export const sessionStore = createStore("sessionStorage");
