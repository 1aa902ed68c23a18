// Runs a script as `node script` would, in a Node that was started before the script was known.
// The instructions are those that start.py describes. An argument names a TypeScript file to warm up on.
"use strict";
const fs = require("node:fs");
const Module = require("node:module");
const { performance, PerformanceEntry } = require("node:perf_hooks");

const INSTRUCTIONS = 3;

/**
 * Wraps the method or getter `name`, on `object` or on the prototype that defines it.
 * @param {object} object
 * @param {string} name
 * @param {(original: (...values: any[]) => any, receiver: any, values: any[]) => unknown} replacement
 */
function wrapProperty(object, name, replacement) {
  const descriptor = Object.getOwnPropertyDescriptor(object, name);
  if (!descriptor) {
    const prototype = Object.getPrototypeOf(object);
    if (prototype) wrapProperty(prototype, name, replacement);
    return;
  }
  const kind = descriptor.get ? "get" : "value";
  if (typeof descriptor[kind] !== "function") return;
  /** @type {ProxyHandler<(...values: any[]) => any>} */
  const handler = { apply: (target, receiver, values) => replacement(target.bind(receiver), receiver, values) };
  Reflect.defineProperty(object, name, { ...descriptor, [kind]: new Proxy(descriptor[kind], handler) });
}

/** Makes the clocks that count from the start of the process count from each call of the returned function. */
function installRunClocks() {
  const getProcessTime = performance.now.bind(performance);
  let offsetMs = 0;
  const shiftTime = (/** @type {number} */ time) => (time > 0 ? Math.max(0, time - offsetMs) : time);
  wrapProperty(process, "uptime", () => (getProcessTime() - offsetMs) / 1000);
  wrapProperty(performance, "now", (original) => original() - offsetMs);
  wrapProperty(performance, "timeOrigin", (original) => original() + offsetMs);
  wrapProperty(Event.prototype, "timeStamp", (original) => shiftTime(original()));
  for (const name of ["duration", "nodeStart", "v8Start", "environment", "loopStart", "loopExit", "bootstrapComplete"]) {
    wrapProperty(performance.nodeTiming, name, (original) => shiftTime(original()));
  }
  // Marks and measures hold the script's own times. Node creates all other entries with the process's clock.
  wrapProperty(PerformanceEntry.prototype, "startTime", (original, entry) =>
    ["mark", "measure"].includes(entry.entryType) ? original() : shiftTime(original()),
  );
  wrapProperty(performance, "mark", (original, _, values) =>
    values.length === 0 || typeof (values[1] ?? {}) !== "object"
      ? original(...values)
      : original(values[0], { ...values[1], startTime: values[1]?.startTime ?? getProcessTime() - offsetMs }),
  );
  wrapProperty(performance, "measure", (original, _, values) => {
    const [name, startOrOptions, endMark] = values;
    const options = typeof startOrOptions === "object" ? { ...startOrOptions } : { start: startOrOptions };
    const hasEnd = [endMark, options.end, options.duration].some((value) => value !== undefined);
    return hasEnd || values.length === 0
      ? original(...values)
      : original(name, { ...options, end: getProcessTime() - offsetMs });
  });
  let initialUsage = { idle: 0, active: 0, utilization: 0 };
  const getProcessUsage = performance.eventLoopUtilization.bind(performance);
  wrapProperty(performance, "eventLoopUtilization", (original, _, [first, second]) => {
    const usage = second ? first : original(initialUsage);
    return first ? original(usage, second ?? first) : usage;
  });
  return () => {
    offsetMs = getProcessTime();
    initialUsage = getProcessUsage();
  };
}

function run() {
  const restartClocks = installRunClocks();
  fs.writeSync(INSTRUCTIONS, "w");
  const chunks = [];
  const buffer = Buffer.alloc(1 << 16);
  for (let length; (length = fs.readSync(INSTRUCTIONS, buffer)) > 0; ) {
    chunks.push(Buffer.from(buffer.subarray(0, length)));
  }
  fs.closeSync(INSTRUCTIONS);
  restartClocks();
  const [cwd = "/", umask, flags = "", , , , count, ...rest] = Buffer.concat(chunks).toString().split("\0");
  process.chdir(cwd);
  process.umask(Number(umask));
  if (flags.includes("m")) {
    // Node has no dup2, but a new descriptor takes the lowest free number.
    fs.closeSync(2);
    fs.openSync("/proc/self/fd/1", "w");
  }
  for (const variable of rest.splice(0, Number(count))) {
    const at = variable.indexOf("=");
    process.env[variable.slice(0, at)] = variable.slice(at + 1);
  }
  process.argv.splice(1, Infinity, ...rest);
  // Otherwise the script's package folders and `require.main` would be this file's.
  Reflect.deleteProperty(process, "mainModule");
  Module.runMain();
}

const warmUp = process.argv[2];
if (warmUp) {
  import(warmUp).finally(() => setImmediate(run));
} else {
  setImmediate(run);
}
