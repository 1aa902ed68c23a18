// Calls a script's entry point: node entry.mjs NAME SCRIPT [ARGS...]. What it returns is the exit code.
import process from "node:process";
import { pathToFileURL } from "node:url";

const [, name = ""] = process.argv.splice(1, 2);
const script = process.argv[1] ?? "";
/** @type {Record<string, unknown> & {default?: Record<string, unknown>}} */
const loaded = await import(pathToFileURL(script).href);
const entry = loaded[name] ?? loaded.default?.[name];
if (typeof entry !== "function") {
  process.stderr.write(`blitz: ${script} exports no function \`${name}\`, which is its entry_point\n`);
  process.exit(1);
}
const value = await entry();
if (Number.isInteger(value)) {
  process.exitCode = value;
}
