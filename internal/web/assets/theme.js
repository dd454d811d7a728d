// @ts-check
// The theme is the system's, until the reader chooses the other. That choice lasts, and holds for all tabs.

const THEME_KEY = "distattrd-theme";
const systemIsDark = matchMedia("(prefers-color-scheme: dark)");

/** @returns {string} */
const systemTheme = () => (systemIsDark.matches ? "dark" : "light");

/** @param {string} theme */
function showTheme(theme) {
  document.documentElement.dataset.theme = theme;
  for (const canvas of document.querySelectorAll("canvas")) canvas.dispatchEvent(new Event("themechange"));
}

/**
 * withStorage gives null where the browser forbids storage, as it may for a file. The choice then lasts until a reload.
 * @template T
 * @param {(storage: Storage) => T} use
 * @returns {T | null}
 */
function withStorage(use) {
  try {
    return use(localStorage);
  } catch {
    return null;
  }
}

function switchTheme() {
  const theme = document.documentElement.dataset.theme === "dark" ? "light" : "dark";
  withStorage((storage) => (theme === systemTheme() ? storage.removeItem(THEME_KEY) : storage.setItem(THEME_KEY, theme)));
  showTheme(theme);
}

function followTheme() {
  const update = () => showTheme(withStorage((storage) => storage.getItem(THEME_KEY)) ?? systemTheme());
  systemIsDark.addEventListener("change", update);
  addEventListener("storage", update);
  update();
}
