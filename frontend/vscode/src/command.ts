// Runs the `viceroy` command. No shell is involved, so paths and rank text stay text.
import { execFile } from "node:child_process";
import * as vscode from "vscode";

const timeoutMs = 60_000;
const maxOutputBytes = 256 * 1024 * 1024;

export function commandLine(args: string[]): [string, string[]] {
  const setting = vscode.workspace.getConfiguration("viceroy").get<string[]>("command", []);
  const [program = "viceroy", ...leading] = setting;
  return [program, [...leading, ...args]];
}

/** What the command prints. Rejects with what it complained of. */
export function run(...args: string[]): Promise<string> {
  const [program, all] = commandLine(args);
  const cwd = vscode.workspace.workspaceFolders?.[0]?.uri.fsPath;
  return new Promise((resolve, reject) => {
    const options = { cwd, timeout: timeoutMs, maxBuffer: maxOutputBytes };
    execFile(program, all, options, (error, stdout, stderr) => {
      if (!error) {
        resolve(stdout);
      } else if (error.code === "ENOENT") {
        reject(
          new Error(`"${program}" was not found. Give its path in the setting viceroy.command.`),
        );
      } else {
        reject(new Error(stderr.trim() || error.message));
      }
    });
  });
}

export async function runJson<Result>(...args: string[]): Promise<Result> {
  return JSON.parse(await run(...args, "--json")) as Result;
}
