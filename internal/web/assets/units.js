// @ts-check
// Sizes, times and shares, written digit for digit as the terminal writes them (package units).

/**
 * fixed is toFixed with Go's rounding, in which an exact tie goes to the even digit.
 * @param {number} n
 * @param {number} decimals
 * @returns {string}
 */
function fixed(n, decimals) {
  const text = n.toFixed(decimals);
  const isTie = (n * 2 ** (decimals + 1)) % 2 === 1;
  const last = Number(text.at(-1));
  return isTie && last % 2 === 1 ? text.slice(0, -1) + (last - 1) : text;
}

/**
 * bytes takes a string too, which is how JSON has a 64-bit integer.
 * @param {number | string} size
 * @returns {string}
 */
function bytes(size) {
  let n = Math.round(Number(size));
  let unit = 0;
  for (; n >= 1024; unit++) n /= 1024;
  return `${Number(fixed(n, 2))} ${["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][unit]}`;
}

/**
 * threeDigits writes at least three digits of a number, and all those before its point.
 * @param {number} n
 * @returns {string}
 */
function threeDigits(n) {
  if (n >= 100 || n <= 0) return fixed(n, 0);
  const decimals = Math.min(2 - Math.floor(Math.log10(n)), 100);
  return fixed(n, decimals).replace(/\.?0+$/, "");
}

/**
 * @param {number} seconds
 * @returns {string}
 */
function duration(seconds) {
  if (seconds === 0) return "0s";
  const units = ["ns", "µs", "ms", "s"];
  let n = seconds * 1e9;
  for (; units.length > 1 && Math.round(n) >= 1000; n /= 1000) units.shift();
  return threeDigits(n) + units[0];
}

/**
 * instant writes a point in a step, for which three digits would not tell neighbours apart.
 * @param {number} seconds
 * @returns {string}
 */
function instant(seconds) {
  if (seconds >= 1) return `${fixed(seconds, 3)}s`;
  return seconds >= 1e-3 ? `${fixed(seconds * 1e3, 2)}ms` : `${fixed(seconds * 1e6, 1)}µs`;
}

/** @type {(part: number, whole: number) => string} */
const share = (part, whole) => `${fixed(whole ? 100 * (part / whole) : 0, 1)}%`;

/** @type {(n: number | string) => string} */
const count = (n) => Number(n).toLocaleString("en");

/** @type {(n: number, noun: string) => string} */
const some = (n, noun) => `${count(n)} ${noun}${n === 1 ? "" : "s"}`;
