// Builds trl_lens/static: the bundle, and the notices of the libraries in it.
import { readdir, readFile, writeFile } from "node:fs/promises";
import { build } from "esbuild";

const STATIC = "../trl_lens/static";

const { metafile } = await build({
  entryPoints: ["src/main.tsx"],
  outfile: `${STATIC}/lens.js`,
  bundle: true,
  minify: true,
  format: "esm",
  target: "es2022",
  define: { global: "globalThis" },
  loader: { ".css": "text" },
  legalComments: "eof",
  banner: { js: "/* trl-lens. Its libraries' licences are in trl_lens/static/NOTICES.txt. */" },
  metafile: true,
});

const folders = Object.keys(metafile.inputs).flatMap(
  (path) => path.match(/^node_modules\/(?:.*node_modules\/)?(?:@[^/]+\/)?[^/]+/) ?? [],
);
const notices = await Promise.all([...new Set(folders)].sort().map(notice));
await writeFile(`${STATIC}/NOTICES.txt`, notices.join(`\n${"-".repeat(80)}\n\n`));

async function notice(folder) {
  const { name, version, license } = JSON.parse(await readFile(`${folder}/package.json`, "utf8"));
  const file = (await readdir(folder)).sort().find((entry) => /^licen[cs]e/i.test(entry));
  const text = file ? await readFile(`${folder}/${file}`, "utf8") : "";
  const heading = `${name} ${version}${license ? ` (${license})` : ""}`;
  return `${`${heading}\n\n${text.replaceAll("\r", "")}`.trim()}\n`;
}
