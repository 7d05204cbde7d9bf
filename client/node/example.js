// node example.js --image photo.png "What is this?"
//
// Prints, as JSON, a digest of each item's rows and the answer; or the rule of a refusal.
// Only an engine needs the rows. A caller that wants just the answer can leave out `fetch`.

import { createHash } from "node:crypto";
import { readFileSync } from "node:fs";
import { parseArgs } from "node:util";

import { Client, Refusal } from "./client.js";

const { values: flags, positionals: words } = parseArgs({
  allowPositionals: true,
  options: {
    encoder: { type: "string", default: "127.0.0.1:50051" },
    prefill: { type: "string", default: "127.0.0.1:50052" },
    image: { type: "string", multiple: true, default: [] },
    video: { type: "string", multiple: true, default: [] },
    audio: { type: "string", multiple: true, default: [] },
    "max-tokens": { type: "string", default: "64" },
  },
});

async function ask(client) {
  const parts = [];
  const uploads = [];
  for (const kind of ["image", "video", "audio"]) {
    for (const path of flags[kind]) {
      uploads.push(readFileSync(path));
      parts.push({ [kind]: { uploadBytes: uploads.at(-1).length } });
    }
  }
  parts.push({ text: words.join(" ") });
  const requiredFeatures = flags.audio.length ? ["audio"] : [];
  const chat = { messages: [{ role: "user", parts }], requiredFeatures };
  const encoded = await client.encode(chat, uploads);

  return client.holding(encoded, async () => {
    const answer = { rows: [], text: "", tokenIds: [], logprobs: [] };
    for (const item of encoded.handoff.items) {
      const rows = await client.fetch(encoded, item);
      answer.rows.push(createHash("sha256").update(rows).digest("hex"));
    }
    const sampling = { maxTokens: Number(flags["max-tokens"]) };
    for await (const { text, tokenIds, logprobs, finish } of client.generate(encoded, sampling)) {
      answer.text += text;
      answer.tokenIds.push(...tokenIds);
      answer.logprobs.push(...logprobs);
      answer.finishReason = finish?.reason;
    }
    return answer;
  });
}

const client = new Client({ ...flags, token: process.env.MMHANDOFF_TOKEN });
try {
  console.log(JSON.stringify(await ask(client)));
} catch (error) {
  if (!(error instanceof Refusal)) throw error;
  console.log(JSON.stringify({ rule: error.rule, message: error.message }));
  process.exitCode = 1;
} finally {
  client.close();
}
