import { readFileSync } from "node:fs";

import { openai } from "@ai-sdk/openai";
import { tool, ToolLoopAgent } from "ai";
import { z } from "zod";

const read_file = tool({
  description: "Read a text file.",
  inputSchema: z.object({ path: z.string() }),
  execute: ({ path }) => readFileSync(path, "utf8"),
});

const instructions = readFileSync("instructions.txt", "utf8");
const agent = new ToolLoopAgent({ model: openai("agent"), instructions, tools: { read_file } });
const messages = [];
for (const question of process.argv.slice(2)) {
  messages.push({ role: "user", content: question });
  const result = await agent.stream({ messages });
  console.log(await result.text);
  messages.push(...(await result.response).messages);
}
