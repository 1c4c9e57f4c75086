// Runs commands through sandbox-runtime in one long-lived process.
// It reads one JSON request per stdin line and writes one JSON response per stdout line.
import { spawn } from 'node:child_process';
import { homedir } from 'node:os';
import { createInterface } from 'node:readline';

const [library, ...workspaces] = process.argv.slice(2);
const { SandboxManager } = await import(library);
await SandboxManager.initialize({
  network: { allowedDomains: [], deniedDomains: [] },
  filesystem: { denyRead: [homedir()], allowWrite: workspaces, denyWrite: [] },
});

async function handleRequest({ id, params: { command, cwd } }) {
  const startTime = performance.now();
  const wrapped = await SandboxManager.wrapWithSandbox(command);
  const child = spawn(wrapped, { shell: true, cwd, stdio: ['ignore', 'pipe', 'pipe'] });
  let stdout = '';
  child.stdout.on('data', (data) => { stdout += data; });
  let stderr = '';
  child.stderr.on('data', (data) => { stderr += data; });
  child.on('close', (status) => {
    SandboxManager.cleanupAfterCommand();
    const milliseconds = performance.now() - startTime;
    console.log(JSON.stringify({ id, result: { milliseconds, status, stdout, stderr } }));
  });
}

for await (const line of createInterface({ input: process.stdin })) handleRequest(JSON.parse(line));
await SandboxManager.reset();
process.exit(0);
