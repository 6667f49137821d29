// Starts `viceroy dap` and fills in what a configuration leaves out.
import * as path from "node:path";
import * as vscode from "vscode";
import { commandLine, runFor } from "./command";
import { chooseController } from "./controllers";
import { debugType } from "./protocol";

const attach = { type: debugType, request: "attach", name: "Viceroy: attach" };
const currentFile = {
  type: debugType,
  request: "launch",
  name: "Viceroy: current file",
  program: "${file}",
};

/** What a script needs, if it imports a training library and has no actors. Nothing to cancel. */
async function askForRanks(script: string, memory: vscode.Memento): Promise<object | undefined> {
  const workspaceFolder = vscode.workspace.getWorkspaceFolder(vscode.Uri.file(script));
  const described = await runFor({ workspaceFolder }, ["dap", "--describe", script]);
  if (!(JSON.parse(described) as { mayNeedRanks: boolean }).mayNeedRanks) {
    return {};
  }
  const key = `ranks of ${script}`;
  const answer = await vscode.window.showInputBox({
    title: `How many ranks run ${path.basename(script)}?`,
    prompt: "As with torchrun. Give 1 if it starts its own ranks, or nothing for plain Python.",
    value: memory.get(key, "2"),
    ignoreFocusOut: true,
    validateInput: (text) =>
      /^\s*([1-9]\d*)?\s*$/.test(text) ? undefined : "Give a number from 1.",
  });
  if (answer === undefined) {
    return undefined;
  }
  await memory.update(key, answer);
  return answer.trim() ? { nprocPerNode: Number(answer) } : {};
}

/** With no launch.json, F5 gives an empty configuration. */
async function resolveEmpty(
  given: vscode.DebugConfiguration,
  memory: vscode.Memento,
): Promise<vscode.DebugConfiguration | undefined> {
  if (given.request) {
    return given;
  }
  const script = vscode.window.activeTextEditor?.document.uri.fsPath;
  const ranks = script ? await askForRanks(script, memory) : {};
  return ranks && { ...given, ...currentFile, ...ranks };
}

async function resolve(
  folder: vscode.WorkspaceFolder | undefined,
  configuration: vscode.DebugConfiguration,
): Promise<vscode.DebugConfiguration | undefined> {
  // VS Code says nothing if an adapter cannot start. This fails with the reason.
  await runFor({ workspaceFolder: folder, configuration }, ["--version"]);
  if (configuration.request === "launch") {
    const hasTerminal = (configuration.console ?? "internalConsole") !== "internalConsole";
    return {
      cwd: folder?.uri.fsPath,
      internalConsoleOptions: hasTerminal ? "neverOpen" : "openOnSessionStart",
      ...configuration,
    };
  }
  const controller = (configuration.controller as number | undefined) ?? (await chooseController());
  return controller === undefined ? undefined : { ...configuration, controller };
}

export function registerDebugger(memory: vscode.Memento): vscode.Disposable {
  return vscode.Disposable.from(
    vscode.debug.registerDebugAdapterDescriptorFactory(debugType, {
      createDebugAdapterDescriptor: (session) =>
        new vscode.DebugAdapterExecutable(...commandLine(["dap"], session), {
          cwd: session.workspaceFolder?.uri.fsPath,
        }),
    }),
    vscode.debug.registerDebugConfigurationProvider(debugType, {
      resolveDebugConfiguration: (_, given) => resolveEmpty(given, memory),
      resolveDebugConfigurationWithSubstitutedVariables: resolve,
    }),
    vscode.debug.registerDebugConfigurationProvider(
      debugType,
      { provideDebugConfigurations: () => [currentFile, attach] },
      vscode.DebugConfigurationProviderTriggerKind.Dynamic,
    ),
    vscode.commands.registerCommand("viceroy.attach", () =>
      vscode.debug.startDebugging(vscode.workspace.workspaceFolders?.[0], attach),
    ),
  );
}
