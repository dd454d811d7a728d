// @ts-check
// Calls to the server that sent the page.

const SERVICE = "distattr.v1.ProgramService/";
// A connection that has died gives no error, so a call is given up after so many milliseconds. One that plans may take longer.
const CALL_TIMEOUT = 30_000;
const PLAN_TIMEOUT = 120_000;

/** @type {(signal: AbortSignal) => AbortSignal} */
const orPlanTimeout = (signal) => AbortSignal.any([signal, AbortSignal.timeout(PLAN_TIMEOUT)]);

/** A Failure's code is Connect's. It is "unavailable" also if the server did not answer. */
class Failure extends Error {
  /**
   * @param {string} code
   * @param {string} message
   */
  constructor(code, message) {
    super(message);
    this.code = code;
  }
}

const noAnswer = () => new Failure("unavailable", "the server does not answer");

/** When the server last answered anything, if it has. @type {Date | undefined} */
let lastHeard;

/**
 * request returns what read makes of an answer, or throws a Failure. Paths are relative, so that the page works below a proxy's prefix.
 * @param {string} path
 * @param {RequestInit} init
 * @param {(answer: Response) => Promise<any>} read
 * @returns {Promise<any>}
 */
async function request(path, init, read) {
  const token = sessionStorage.getItem("token");
  const headers = { ...init.headers, ...(token && { Authorization: `Bearer ${token}` }) };
  const lost = () => Promise.reject(noAnswer());
  const answer = await fetch(path, { ...init, headers }).catch(lost);
  if (!answer.ok) {
    const { code, message } = await answer.json().catch(() => ({}));
    throw new Failure(code ?? "unavailable", message ?? `the server answered ${answer.status}`);
  }
  const result = await read(answer).catch(lost);
  lastHeard = new Date();
  return result;
}

/**
 * @param {string} method
 * @param {object} message
 * @param {AbortSignal} [signal]
 * @returns {Promise<any>}
 */
function call(method, message, signal) {
  const init = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(message), signal };
  return request(SERVICE + method, init, (answer) => answer.json());
}

/**
 * listAll returns a field's entries from all pages. next gives what asks for the page after an entry.
 * @param {string} method
 * @param {object} message
 * @param {string} field
 * @param {(last: any) => object} next
 * @returns {Promise<any[]>}
 */
async function listAll(method, message, field, next) {
  const all = [];
  for (let page = {}; ; page = next(all.at(-1))) {
    const answer = await call(method, { ...message, ...page }, AbortSignal.timeout(CALL_TIMEOUT));
    all.push(...answer[field]);
    if (!answer.more) return all;
  }
}

/**
 * fetchPlan returns a stored version, with the functions that fetch its further parts.
 * @param {string} name
 * @param {string} version
 * @param {AbortSignal} signal
 * @returns {Promise<any>}
 */
async function fetchPlan(name, version, signal) {
  /** @type {(query: Record<string, string>, signal: AbortSignal) => Promise<any>} */
  function fetchPart(query, signal) {
    const path = `viewer/plan?${new URLSearchParams({ name, version, ...query })}`;
    return request(path, { signal: orPlanTimeout(signal) }, (answer) => decodePart(answer.body));
  }
  return {
    ...(await fetchPart({}, signal)),
    name,
    fetchTimeline: () => fetchPart({ part: "timeline" }, signal),
    fetchProgram: (/** @type {number} */ rank, /** @type {AbortSignal} */ signal) => fetchPart({ part: "program", rank: String(rank) }, signal),
  };
}
