// Commands that choose which ranks stop and which ranks step.
import * as vscode from "vscode";
import { request, type Stepping } from "./protocol";

const examples = "trainers, trainers 0:8:2, 3 or hosts=1,gpus=0:4";

/** A breakpoint's condition is "@RANKS", "@RANKS if EXPRESSION" or just an expression. */
function splitCondition(condition = ""): [ranks: string, expression: string] {
  const match = /^\s*@(.*?)(?:\sif\s(.*))?$/s.exec(condition);
  return match ? [match[1]?.trim() ?? "", match[2] ?? ""] : ["", condition];
}

function joinCondition(ranks: string, expression: string): string {
  if (!ranks) {
    return expression;
  }
  return expression ? `@${ranks} if ${expression}` : `@${ranks}`;
}

async function chooseRanks(): Promise<void> {
  const ranks = await vscode.window.showInputBox({
    title: "Ranks on which breakpoints stop",
    prompt: `For example ${examples}. Empty for everywhere.`,
    value: (await request("viceroy/configure", {})).ranks,
  });
  if (ranks !== undefined) {
    await request("viceroy/configure", { ranks });
  }
}

async function chooseStepping(): Promise<void> {
  const { stepping: current } = await request("viceroy/configure", {});
  const choices: [Stepping, string, string][] = [
    ["group", "The group", "A step moves every rank at the same line. Continue resumes all."],
    ["rank", "One rank", "Only the selected rank moves."],
  ];
  const chosen = await vscode.window.showQuickPick(
    choices.map(([stepping, label, detail]) => ({
      stepping,
      label,
      detail,
      description: stepping === current ? "current" : "",
    })),
    { title: "What a step moves" },
  );
  if (chosen) {
    await request("viceroy/configure", { stepping: chosen.stepping });
  }
}

/** `clicked` comes from the gutter's menu; from the palette, the cursor's line is meant. */
async function limitBreakpoint(clicked?: { uri: vscode.Uri; lineNumber: number }): Promise<void> {
  const editor = vscode.window.activeTextEditor;
  const uri = clicked?.uri ?? editor?.document.uri;
  const line = clicked ? clicked.lineNumber - 1 : editor?.selection.active.line;
  if (!uri || line === undefined) {
    return;
  }
  const old = vscode.debug.breakpoints.find(
    (point) =>
      point instanceof vscode.SourceBreakpoint &&
      point.location.uri.toString() === uri.toString() &&
      point.location.range.start.line === line,
  );
  const [value, expression] = splitCondition(old?.condition);
  const ranks = await vscode.window.showInputBox({
    title: `Ranks that stop at line ${line + 1}`,
    prompt: `For example ${examples}.`,
    value,
  });
  if (ranks === undefined) {
    return;
  }
  vscode.debug.removeBreakpoints(old ? [old] : []);
  const place = new vscode.Location(uri, new vscode.Position(line, 0));
  const condition = joinCondition(ranks.trim(), expression);
  vscode.debug.addBreakpoints([
    new vscode.SourceBreakpoint(place, true, condition, old?.hitCondition, old?.logMessage),
  ]);
}

export function registerRanks(): vscode.Disposable {
  return vscode.Disposable.from(
    vscode.commands.registerCommand("viceroy.chooseRanks", chooseRanks),
    vscode.commands.registerCommand("viceroy.chooseStepping", chooseStepping),
    vscode.commands.registerCommand("viceroy.limitBreakpoint", limitBreakpoint),
  );
}
