// Runs the `viceroy` command. No shell is involved, so paths and rank text stay text.
import { execFile } from "node:child_process";
import * as vscode from "vscode";
import { installingInterpreter, loadInterpreter, selectedInterpreter } from "./interpreter";
import { activeSession } from "./protocol";

const timeoutMs = 60_000;
const maxOutputBytes = 256 * 1024 * 1024;

/** What a command is run for: a debug session, or one that is about to start. */
export interface Purpose {
  workspaceFolder?: vscode.WorkspaceFolder;
  configuration?: vscode.DebugConfiguration;
}

export function folderOf(purpose: Purpose | undefined = activeSession()): vscode.Uri | undefined {
  return (purpose?.workspaceFolder ?? vscode.workspace.workspaceFolders?.[0])?.uri;
}

/** docs/vscode.md gives the order in which Viceroy is looked for. */
export function commandLine(
  args: string[],
  purpose: Purpose | undefined = activeSession(),
): [string, string[]] {
  const folder = folderOf(purpose);
  const setting = vscode.workspace.getConfiguration("viceroy", folder).get<string[]>("command", []);
  const interpreter =
    (purpose?.configuration?.python as string | undefined) ??
    (setting.length ? undefined : (selectedInterpreter(folder) ?? installingInterpreter()));
  const words = interpreter ? [interpreter, "-P", "-m", "viceroy"] : setting;
  const [program = "viceroy", ...leading] = words;
  return [program, [...leading, ...args]];
}

/** What the command prints. Rejects with what it complained of. */
export function run(...args: string[]): Promise<string> {
  return runFor(activeSession(), args);
}

export async function runFor(purpose: Purpose | undefined, args: string[]): Promise<string> {
  await loadInterpreter();
  const [program, all] = commandLine(args, purpose);
  const cwd = folderOf(purpose)?.fsPath;
  const remedy = "Select an interpreter that has Viceroy, or fill in the setting viceroy.command.";
  return new Promise((resolve, reject) => {
    const options = { cwd, timeout: timeoutMs, maxBuffer: maxOutputBytes };
    execFile(program, all, options, (error, stdout, stderr) => {
      if (!error) {
        resolve(stdout);
      } else if (error.code === "ENOENT") {
        reject(new Error(`"${program}" was not found. ${remedy}`));
      } else if (/No module named viceroy$|Unknown option: -P/m.test(stderr)) {
        reject(new Error(`Viceroy is not installed for ${program}. ${remedy}`));
      } else {
        reject(new Error(stderr.trim().replace(/^viceroy: /, "") || error.message));
      }
    });
  });
}

export async function runJson<Result>(...args: string[]): Promise<Result> {
  return JSON.parse(await run(...args, "--json")) as Result;
}
