// Writes schemas.json: `npm install zod@4 zod-to-json-schema && node write.mjs > schemas.json`
import * as zod4 from "zod";
import * as zod3 from "zod/v3";
import { zodToJsonSchema } from "zod-to-json-schema";

const inBoth = (z) => ({
  record: z.record(z.string(), z.number()),
  enumRecord: z.record(z.enum(["a", "b"]), z.number()),
  regexRecord: z.record(z.string().regex(/^x[0-9]+$/), z.number()),
  uuidRecord: z.record(z.string().uuid(), z.boolean()),
  minRecord: z.record(z.string().min(1), z.boolean()),
  email: z.string().email(),
  url: z.string().url(),
  datetime: z.string().datetime(),
  duration: z.string().duration(),
  base64: z.string().base64(),
  ulid: z.string().ulid(),
  startsWith: z.string().startsWith("a/"),
  integer: z.number().int().positive(),
  tuple: z.tuple([z.string(), z.number()]),
  optionals: z.array(z.string().optional()),
  tagged: z.discriminatedUnion("k", [z.object({ k: z.literal("a"), x: z.number() }), z.object({ k: z.literal("b") })]),
});
const inFour = (z) => ({
  hostname: z.hostname(),
  json: z.json(),
  partialRecord: z.partialRecord(z.enum(["a", "b"]), z.number()),
  numberRecord: z.record(z.number(), z.string()),
  cidr: z.cidrv4(),
});

const lines = [
  ...Object.entries({ ...inBoth(zod4), ...inFour(zod4) }).map(([name, v]) => [`4-${name}`, zod4.toJSONSchema(zod4.object({ v }))]),
  ...Object.entries(inBoth(zod3)).map(([name, v]) => [`3-${name}`, zodToJsonSchema(zod3.object({ v }))]),
].map(([name, schema]) => `${JSON.stringify(name)}: ${JSON.stringify(schema)}`);
console.log(`{\n${lines.join(",\n")}\n}`);
