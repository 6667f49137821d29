// Starts `viceroy dap` and fills in what a configuration leaves out.
import * as vscode from "vscode";
import { commandLine, run } from "./command";
import { chooseController } from "./controllers";
import { debugType } from "./protocol";

const attach = { type: debugType, request: "attach", name: "Viceroy: attach" };
const currentFile = {
  type: debugType,
  request: "launch",
  name: "Viceroy: current file",
  program: "${file}",
};

async function resolve(
  folder: vscode.WorkspaceFolder | undefined,
  given: vscode.DebugConfiguration,
): Promise<vscode.DebugConfiguration | undefined> {
  // With no launch.json, F5 gives an empty configuration.
  const configuration: vscode.DebugConfiguration = given.request
    ? given
    : { ...given, ...currentFile };
  // VS Code says nothing if an adapter cannot start. This fails with the reason.
  await run("dap", "--help");
  if (configuration.request === "launch") {
    return {
      cwd: folder?.uri.fsPath,
      internalConsoleOptions: "openOnSessionStart",
      ...configuration,
    };
  }
  const controller = (configuration.controller as number | undefined) ?? (await chooseController());
  return controller === undefined ? undefined : { ...configuration, controller };
}

export function registerDebugger(): vscode.Disposable {
  return vscode.Disposable.from(
    vscode.debug.registerDebugAdapterDescriptorFactory(debugType, {
      createDebugAdapterDescriptor: ({ workspaceFolder }) =>
        new vscode.DebugAdapterExecutable(...commandLine(["dap"]), {
          cwd: workspaceFolder?.uri.fsPath,
        }),
    }),
    vscode.debug.registerDebugConfigurationProvider(debugType, {
      resolveDebugConfiguration: resolve,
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
