// Builds a plugin: node build.js ENTRY NAME OUTPUT

import { createHash } from "node:crypto";
import { existsSync, readFileSync, renameSync, writeFileSync } from "node:fs";
import { SourceMap } from "node:module";
import { dirname, join, relative, resolve } from "node:path";
import { fileURLToPath } from "node:url";
import { componentize } from "componentize-qjs";
import { build } from "esbuild";

const here = dirname(fileURLToPath(import.meta.url));
const [entry = "", name = "", output = ""] = process.argv.slice(2);
const folder = dirname(entry);

/**
 * For each line of the bundle, the columns at which code from a line of the user's sources starts.
 * @param {string} code
 * @param {SourceMap} map
 * @returns {Record<number, [number, string][]>}
 */
function userLines(code, map) {
  /** @type {Record<number, [number, string][]>} */
  const lines = {};
  for (const [line, text] of code.split("\n").entries()) {
    /** @type {[number, string][]} */
    const starts = [];
    for (const { index } of text.matchAll(/[\w$]+/g)) {
      const found = map.findEntry(line, index);
      if (!("originalSource" in found)) continue;
      const path = resolve(folder, decodeURIComponent(found.originalSource));
      const place = `${relative(folder, path)}:${found.originalLine + 1}`;
      if (!path.startsWith(here) && starts.at(-1)?.[1] !== place) starts.push([index + 1, place]);
    }
    if (starts.length > 0) lines[line + 1] = starts;
  }
  return lines;
}

/** @returns {Promise<{ code: string, lines: ReturnType<typeof userLines> }>} */
async function bundle() {
  const contents = `
    import { exportsOf } from "./src/runtime.ts";
    import definition from ${JSON.stringify(entry)};
    export const { describe, process, invalidate } = exportsOf(definition, ${JSON.stringify(name)}, () => USER_LINES);`;
  const { outputFiles } = await build({
    stdin: { contents, resolveDir: here, sourcefile: "entry.js" },
    absWorkingDir: folder,
    alias: { weir: join(here, "src/index.ts") },
    bundle: true,
    external: ["weir:*"],
    format: "esm",
    logLevel: "warning",
    mainFields: ["module", "main"],
    outfile: "bundle.js",
    platform: "neutral",
    sourcemap: "external",
    write: false,
  }).catch(() => process.exit(1));
  const [map = "", code = ""] = outputFiles.map((file) => file.text);
  return { code, lines: userLines(code, new SourceMap(JSON.parse(map))) };
}

const { code, lines } = await bundle();
const jsSource = `${code}\nvar USER_LINES = ${JSON.stringify(lines)};\n`;

// A snapshot of the engine differs from build to build, and weir takes other bytes for other logic.
// So unchanged sources keep their module.
const stamp = createHash("sha256").update(here).update(jsSource).digest("hex");
const stampFile = `${output}.stamp`;
if (!existsSync(output) || !existsSync(stampFile) || readFileSync(stampFile, "utf8") !== stamp) {
  // Reference counts free most garbage. Collecting cycles would walk the whole heap in each step.
  const witPath = join(here, "../../wit/plugin.wit");
  const { component } = await componentize({ witPath, jsSource, sync: true, disableGc: true }).catch(
    (/** @type {Error} */ error) => {
      const places = [...error.message.matchAll(/:(\d+):\d+\)?$/gm)].flatMap(
        ([, line]) => lines[Number(line)]?.[0]?.[1] ?? [],
      );
      console.error([error.message.split("\n")[0]?.replace(/^.*evaluation: /, ""), ...places].join("\n  at "));
      process.exit(1);
    },
  );
  writeFileSync(`${output}.new`, new Uint8Array(component));
  renameSync(`${output}.new`, output);
  writeFileSync(stampFile, stamp);
}
