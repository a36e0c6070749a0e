// The conformance suite's server scenarios, run against one server directly and through the gateway.
// By hand, with Node.js 22: npm install --prefix .venv @modelcontextprotocol/conformance@0.1.16
//                           node tests/mcp/conformance.mjs .venv
// The suite speaks only HTTP and calls tools by name, so both runs go through the same bridge to stdio.

import { spawn } from "node:child_process";
import { randomUUID } from "node:crypto";
import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { createServer } from "node:http";
import { createRequire } from "node:module";
import { tmpdir } from "node:os";
import { join, resolve } from "node:path";
import { createInterface } from "node:readline";

const modules = resolve(process.argv[2], "node_modules");
const { StreamableHTTPServerTransport } = createRequire(modules + "/")("@modelcontextprotocol/sdk/server/streamableHttp.js");
const python = resolve(".venv/bin/python");
const fixture = resolve("tests/mcp/conformance_server.py");
const folder = mkdtempSync(join(tmpdir(), "conformance-"));
const settings = join(folder, "mcp.json");
writeFileSync(settings, JSON.stringify({ mcpServers: { s: { command: python, args: [fixture] } } }));

async function run(args, prefix) {
  const sessions = new Map();
  const children = [];
  const bridge = createServer(async (request, response) => {
    if (!/^(localhost|127\.0\.0\.1):/.test(request.headers.host)) return response.writeHead(403).end();
    let session = sessions.get(request.headers["mcp-session-id"]);
    if (!session) {
      children.at(-1)?.stdin.end(); // scenarios run one at a time
      const child = spawn(python, args, { stdio: ["pipe", "pipe", "inherit"] });
      children.push(child);
      const open = new Set();
      session = new StreamableHTTPServerTransport({
        sessionIdGenerator: randomUUID,
        onsessioninitialized: (id) => sessions.set(id, session),
      });
      session.onmessage = (message) => {
        for (const named of [message.params, message.params?.ref]) if (named?.name) named.name = prefix + named.name;
        if (message.method && "id" in message) open.add(message.id);
        if (child.stdin.writable) child.stdin.write(JSON.stringify(message) + "\n");
      };
      createInterface(child.stdout).on("line", (line) => {
        const message = JSON.parse(line);
        if (!message.method) open.delete(message.id);
        session.send(message, message.method && { relatedRequestId: [...open].at(-1) }).catch(() => {});
      });
    }
    await session.handleRequest(request, response);
  });
  await new Promise((listening) => bridge.listen(0, "127.0.0.1", listening));
  const url = `http://127.0.0.1:${bridge.address().port}/mcp`;
  const suite = spawn(process.execPath, [join(modules, ".bin/conformance"), "server", "--url", url], { cwd: folder });
  for await (const line of createInterface(suite.stdout)) if (/^(✓|✗|Total)/.test(line)) console.log(line);
  children.at(-1)?.stdin.end();
  bridge.closeAllConnections();
  bridge.close();
}

console.log("Directly");
await run([fixture], "");
console.log("Through the gateway");
await run(["-m", "trio_tools", "serve", "--mcp", settings], "s_");
rmSync(folder, { recursive: true });
