// Classifies texts with a folder from `mpd export --portable`. Import `load`, or run:
//     node classify.js FOLDER < texts.json
import { readFileSync, realpathSync } from "node:fs";
import { join } from "node:path";
import { json } from "node:stream/consumers";
import { fileURLToPath } from "node:url";

import { Tokenizer } from "@huggingface/tokenizers";
import ort from "onnxruntime-node";

/** Returns an async function from a text, or a pair of texts in an array, to its answer. */
export async function load(folder) {
  const read = (name) => JSON.parse(readFileSync(join(folder, name), "utf8"));
  const config = read("config.json");
  const stages = await Promise.all(
    config.stages.map(async ({ graph, inputs }) => ({
      session: await ort.InferenceSession.create(join(folder, graph), { graphOptimizationLevel: "basic" }),
      inputs: inputs.map((input) => ({ ...input, tokenizer: new Tokenizer(read(input.tokenizer), {}) })),
    })),
  );

  return async function classify(text) {
    const texts = [text].flat();
    if (texts.length !== (config.pairs ? 2 : 1) || texts.some((one) => typeof one !== "string")) {
      throw new TypeError(`This classifier takes ${config.pairs ? "a pair of strings" : "one string"}.`);
    }
    for (const { session, inputs } of stages) {
      const feed = {};
      for (const input of inputs) {
        const { ids, attention_mask } = input.tokenizer.encode(prepared(texts, input));
        feed[input.input_ids] = tensor(ids);
        feed[input.attention_mask] = tensor(attention_mask);
      }
      const outputs = await session.run(feed);
      if (!outputs.unsure?.data[0] || session === stages.at(-1).session) return answer(outputs, config);
    }
  };
}

const tensor = (row) => new ort.Tensor("int64", BigInt64Array.from(row, BigInt), [1, row.length]);

function answer({ prediction, confidence, probabilities, refused, parent }, { kind, classes, parents }) {
  const label = {
    single: () => classes[prediction.data[0]],
    multi: () => classes.filter((_, index) => prediction.data[index]),
    regression: () => prediction.data[0],
  }[kind]();
  return {
    label: refused.data[0] ? (parents[parent?.data[0]] ?? null) : label,
    confidence: confidence.data[0],
    probabilities: [...probabilities.data],
  };
}

/** The two steps of preparation that a tokenizer can't take. */
function prepared(texts, input) {
  const [first, second] = input.lowercase_capitals ? texts.map(lowercaseCapitals) : texts;
  if (input.text === 0) return first;
  return input.lowercase_initial ? lowercaseInitial(first, second.trimStart()) : second;
}

function lowercaseCapitals(text) {
  const count = (pattern) => text.slice(0, 200).match(pattern)?.length ?? 0;
  return count(/\p{Lu}/gu) >= Math.max(3, 0.8 * count(/\p{L}/gu)) ? text.toLowerCase() : text;
}

function lowercaseInitial(first, second) {
  const [word] = second.match(/^\p{L}*/u);
  const isName = word === "I" || /.\p{Lu}/u.test(word) || (word.length > 3 && first.includes(` ${word}`));
  return isName ? second : second.replace(/^./u, (initial) => initial.toLowerCase());
}

if (process.argv[1] && realpathSync(process.argv[1]) === fileURLToPath(import.meta.url)) {
  const classify = await load(process.argv[2]);
  for (const text of await json(process.stdin)) console.log(JSON.stringify(await classify(text)));
}
