import { readFileSync } from "node:fs";

import { createMCPClient } from "@ai-sdk/mcp";
import { openai } from "@ai-sdk/openai";
import { ToolLoopAgent } from "ai";

const [subject, prompt] = process.argv.slice(2);
const url = `${process.env.MEMPLANE_URL}/mcp?subject=${subject}`;
const headers = { Authorization: `Bearer ${process.env.MEMPLANE_API_KEY}` };
const instructions = readFileSync("instructions.txt", "utf8");

const memory = await createMCPClient({ transport: { type: "http", url, headers } });
const agent = new ToolLoopAgent({ model: openai("agent"), instructions, tools: await memory.tools() });
console.log((await agent.generate({ prompt })).text);
await memory.close();
