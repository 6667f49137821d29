import * as vscode from "vscode";
import { registerCells } from "./cells";
import { registerDebugger } from "./debugger";
import { registerMeshes } from "./meshes";
import { registerRanks } from "./ranks";
import { registerStacks } from "./stacks";
import { registerTraces } from "./traces";

export function activate(context: vscode.ExtensionContext): void {
  context.subscriptions.push(
    registerCells(),
    registerDebugger(),
    registerMeshes(),
    registerRanks(),
    registerStacks(),
    registerTraces(),
  );
}
