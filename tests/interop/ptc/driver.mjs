// Runs programs through LibreChat's own client. Every stdin line is a JSON request. The matching
// stdout line has the content for the model, and the tool calls with their HTTP request numbers.
import { existsSync } from 'node:fs';
import { createInterface } from 'node:readline';
import { createBashProgrammaticToolCallingTool } from '@librechat/agents';
import { tool } from '@librechat/agents/langchain/tools';

const createSchema = () => ({ type: 'object', properties: {} });

const handlers = {
  'look-up': (input) => JSON.stringify({ value: input }),
  'say.back': (input) => input.text,
  refuse: (input) => {
    throw new Error(`refused ${input.what}`);
  },
};

async function runProgram({ url, token, workspace, code, files, stopOnceExists }) {
  const calls = [];
  let requestCount = 0;
  const toolDefs = [];
  const toolMap = new Map();
  for (const [name, handler] of Object.entries(handlers)) {
    const callTool = async (input) => {
      calls.push({ name, input, request: requestCount });
      return handler(input);
    };
    const description = name;
    toolDefs.push({ name, description, parameters: createSchema(), allowed_callers: ['code_execution'] });
    toolMap.set(name, tool(callTool, { name, description, schema: createSchema() }));
  }
  const client = createBashProgrammaticToolCallingTool({
    baseUrl: url,
    workspaceId: workspace,
    executionProfile: 'stateful',
    runTimeoutMs: 60_000,
    authHeaders: () => {
      requestCount += 1;
      return { Authorization: `Bearer ${token}`, 'X-LibreChat-Code-Worker-ID': 'local' };
    },
  });
  const controller = new AbortController();
  const watcher = setInterval(() => existsSync(stopOnceExists ?? '') && controller.abort(), 20);
  const toolCall = { id: 'call', name: client.name, toolMap, toolDefs, _injected_files: files };
  try {
    const message = await client.invoke({ code }, { toolCall, signal: controller.signal });
    return { calls, content: message.content, artifact: message.artifact };
  } catch (error) {
    return { calls, error: error.message };
  } finally {
    clearInterval(watcher);
  }
}

for await (const line of createInterface({ input: process.stdin })) {
  console.log(JSON.stringify(await runProgram(JSON.parse(line))));
}
