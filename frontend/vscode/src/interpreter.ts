// Interpreters that may have Viceroy: the one that is selected in the Python extension, if that is
// installed, and the one that installed this extension.
import { existsSync, readFileSync } from "node:fs";
import * as path from "node:path";
import * as vscode from "vscode";

interface PythonApi {
  environments: { getActiveEnvironmentPath(folder?: vscode.Uri): { path: string } };
}

function pythonExtension(): vscode.Extension<PythonApi> | undefined {
  return vscode.extensions.getExtension<PythonApi>("ms-python.python");
}

/** After this, `selectedInterpreter` knows the selection. */
export async function loadInterpreter(): Promise<void> {
  await pythonExtension()?.activate();
}

export function selectedInterpreter(folder?: vscode.Uri): string | undefined {
  const extension = pythonExtension();
  const selected = extension?.isActive
    ? extension.exports.environments.getActiveEnvironmentPath(folder).path
    : undefined;
  return selected === "python" ? undefined : selected; // Its word for no selection.
}

/** Nothing if there is a `viceroy` on the PATH, or if that environment has been removed since. */
export function installingInterpreter(): string | undefined {
  const folders = process.env.PATH?.split(path.delimiter) ?? [];
  const text = readFileSync(path.join(__dirname, "installer.json"), "utf8");
  const { python } = JSON.parse(text) as { python: string };
  const isOnPath = folders.some((folder) => existsSync(path.join(folder, "viceroy")));
  return isOnPath || !existsSync(python) ? undefined : python;
}
