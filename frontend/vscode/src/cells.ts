// A notebook cell has no path that the kernel knows. The kernel names its code by its text.
import * as vscode from "vscode";
import { activeSession, debugType } from "./protocol";

const scheme = "vscode-notebook-cell";
const typingPauseMs = 300;

interface Message {
  command?: string;
  arguments?: { source?: { path?: string; adapterData?: object } };
}

function addCellText(message: Message): void {
  const source = message.command === "setBreakpoints" ? message.arguments?.source : undefined;
  if (source?.path?.startsWith(`${scheme}:`)) {
    const cell = vscode.workspace.textDocuments.find(({ uri }) => uri.toString() === source.path);
    source.adapterData = cell && { cell: cell.getText() };
  }
}

/** VS Code sends breakpoints when they change, but not when their cell does. */
function sendAgain(cell: string): void {
  const points = vscode.debug.breakpoints.filter(
    (point) => point instanceof vscode.SourceBreakpoint && point.location.uri.toString() === cell,
  );
  if (points.length > 0) {
    vscode.debug.removeBreakpoints(points);
    vscode.debug.addBreakpoints(points);
  }
}

export function registerCells(): vscode.Disposable {
  const timers = new Map<string, NodeJS.Timeout>();
  return vscode.Disposable.from(
    vscode.debug.registerDebugAdapterTrackerFactory(debugType, {
      createDebugAdapterTracker: () => ({ onWillReceiveMessage: addCellText }),
    }),
    vscode.workspace.onDidChangeTextDocument(({ document: { uri }, contentChanges }) => {
      if (uri.scheme === scheme && contentChanges.length > 0 && activeSession()) {
        const cell = uri.toString();
        clearTimeout(timers.get(cell));
        timers.set(cell, setTimeout(sendAgain, typingPauseMs, cell));
      }
    }),
  );
}
