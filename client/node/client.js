// A caller of both services, written from docs/protocol.md and the schema alone.

import { fileURLToPath } from "node:url";
import { isDeepStrictEqual } from "node:util";

import grpc from "@grpc/grpc-js";
import { loadSync } from "@grpc/proto-loader";
import { xxhash3 } from "hash-wasm";

const schema = loadSync(
  ["mmhandoff/v1/encoder.proto", "mmhandoff/v1/prefill.proto", "status.proto", "relay.proto"],
  {
    includeDirs: ["../../proto", "."].map((path) => fileURLToPath(new URL(path, import.meta.url))),
    longs: String, // a Number would round a checksum
    defaults: true,
  },
);
const { Encode, Fetch, Renew, Release } = schema["mmhandoff.v1.EncoderService"];
const { Generate } = schema["mmhandoff.v1.PrefillService"];
const Relayed = schema["example.Relayed"];

const UPLOAD_BYTES = 1 << 20;
const CHANNEL_OPTIONS = { "grpc.max_receive_message_length": 1 << 30, "grpc.enable_http_proxy": 0 };
const unchanged = (bytes) => bytes;

/** A failure with a stable `rule`, from a service or from the checks here. */
export class Refusal extends Error {
  constructor(rule, message) {
    super(message);
    this.rule = rule;
  }
}

export class Client {
  #encoder;
  #prefill;
  #metadata = new grpc.Metadata();

  constructor({ encoder, prefill, token, credentials = grpc.credentials.createInsecure() }) {
    this.#encoder = new grpc.Client(encoder, credentials, CHANNEL_OPTIONS);
    this.#prefill = new grpc.Client(prefill, credentials, CHANNEL_OPTIONS);
    if (token) this.#metadata.set("authorization", `Bearer ${token}`);
  }

  /** `uploads` are the files that `chat` announces, in prompt order. */
  encode(chat, uploads) {
    return new Promise((resolve, reject) => {
      const call = this.#encoder.makeClientStreamRequest(
        Encode.path,
        Encode.requestSerialize,
        (bytes) => ({ ...Encode.responseDeserialize(bytes), relayed: Relayed.deserialize(bytes) }),
        this.#metadata,
        (error, encoded) => (error ? reject(refusalOf(error)) : resolve(encoded)),
      );
      call.write({ chat });
      call.on("metadata", (headers) => {
        if (headers.get("mmhandoff-upload")[0] !== "go") return;
        for (const file of uploads) {
          for (let start = 0; start < file.length; start += UPLOAD_BYTES) {
            call.write({ data: file.subarray(start, start + UPLOAD_BYTES) });
          }
        }
        call.end();
      });
    });
  }

  /** The verified rows of one of the handoff's items. */
  async fetch({ handoff }, { contentKey, rows: { dtype, shape, lease, inlineBytes } }) {
    if (inlineBytes) return verified(inlineBytes, "tensor.checksum_mismatch");
    const request = Fetch.requestSerialize({ leaseId: lease.id, rowStop: shape[0] });
    const claimed = { contentKey, dtype, shape, model: { ...handoff.model, name: "" } };
    const rowBytes = Number(shape[1]) * (dtype === "float32" ? 4 : 2);
    const blocks = [];
    let isConfirmed = false;
    let due = 0;
    for await (const { held, block } of this.#stream(this.#encoder, Fetch, request)) {
      if (!isConfirmed) {
        const found = { ...held, model: { ...held?.model, name: "" } };
        isConfirmed = Object.keys(claimed).every((key) => isDeepStrictEqual(claimed[key], found[key]));
        if (!isConfirmed) throw new Refusal("lease.content_mismatch", "the lease holds other rows");
      } else if (block) {
        const [start, count] = [block.rowStart, block.rowCount].map(Number);
        if (start !== due || block.data.length !== count * rowBytes) {
          const what = `${count} rows from ${start} in ${block.data.length} bytes`;
          throw new Refusal("fetch.block_misplaced", `row ${due} is due, but a block has ${what}`);
        }
        blocks.push(await verified(block, "fetch.checksum_mismatch"));
        due += count;
      }
    }
    if (due !== Number(shape[0])) {
      throw new Refusal("fetch.truncated", `${due} rows came, of ${shape[0]}`);
    }
    return Buffer.concat(blocks);
  }

  /** Yields each GenerateResponse. */
  generate({ relayed }, sampling) {
    const fields = [Relayed.serialize(relayed), Generate.requestSerialize({ sampling })];
    return this.#stream(this.#prefill, Generate, Buffer.concat(fields));
  }

  /** Keeps the handoff's leases while `work` runs, and then releases them. */
  async holding({ handoff, leaseSeconds }, work) {
    const leaseIds = handoff.items.flatMap(({ rows }) => rows.lease?.id ?? []);
    // After a failure here the leases expire, and whoever still needs the rows is told so.
    const tell = (method) => this.#call(method, { leaseIds }).catch(console.warn);
    const renewal = setInterval(tell, (leaseSeconds * 1000) / 3, Renew);
    try {
      return await work();
    } finally {
      clearInterval(renewal);
      await tell(Release);
    }
  }

  close() {
    this.#encoder.close();
    this.#prefill.close();
  }

  #call({ path, requestSerialize, responseDeserialize }, request) {
    return new Promise((resolve, reject) => {
      const done = (error, response) => (error ? reject(refusalOf(error)) : resolve(response));
      const method = [path, requestSerialize, responseDeserialize];
      this.#encoder.makeUnaryRequest(...method, request, this.#metadata, done);
    });
  }

  async *#stream(service, { path, responseDeserialize }, bytes) {
    const method = [path, unchanged, responseDeserialize];
    const call = service.makeServerStreamRequest(...method, bytes, this.#metadata);
    try {
      yield* call;
    } catch (error) {
      throw refusalOf(error);
    } finally {
      call.on("error", () => {}).cancel(); // an open Fetch would go on pinning the rows
    }
  }
}

/** XXH3-64 with seed 0, as a BigInt. */
export async function checksumOf(data) {
  return BigInt(`0x${await xxhash3(data)}`);
}

async function verified({ data, checksum }, rule) {
  const found = await checksumOf(data);
  if (String(found) !== checksum) {
    throw new Refusal(rule, `the bytes have checksum ${found} but were sent with ${checksum}`);
  }
  return data;
}

function refusalOf(error) {
  const [trailer] = error.metadata?.get("grpc-status-details-bin") ?? [];
  const details = trailer ? schema["google.rpc.Status"].deserialize(trailer).details : [];
  const info = details.find(({ typeUrl }) => typeUrl.endsWith("/google.rpc.ErrorInfo"));
  const cause = info && schema["google.rpc.ErrorInfo"].deserialize(info.value);
  if (cause?.domain === "mmhandoff") return new Refusal(cause.reason, error.details);
  return error.code in grpc.status
    ? new Refusal(`rpc.${grpc.status[error.code].toLowerCase()}`, error.details)
    : error;
}
