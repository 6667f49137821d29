// The Mesh Stacks view. It asks the command line and not the debug session, so it needs no session
// and works while the controller is busy or holds the GIL.
import { existsSync } from "node:fs";
import * as vscode from "vscode";
import { nameIn } from "../../dashboard/src/format";
import { runJson } from "./command";
import { currentController } from "./controllers";

interface Frame {
  function: string;
  file: string;
  line: number;
  place: string;
  source: string;
}

interface Group {
  mesh: string;
  ranks: number[];
  state: string;
  frames: Frame[];
  kind: string;
  name: string;
}

interface Stacks {
  groups: Group[];
  others: Group[];
  notes: string[];
}

interface Item extends vscode.TreeItem {
  children?: Item[];
}

const { Collapsed, Expanded, None } = vscode.TreeItemCollapsibleState;

function frameItem(frame: Frame): Item {
  const selection = new vscode.Range(
    Math.max(frame.line - 1, 0),
    0,
    Math.max(frame.line - 1, 0),
    0,
  );
  const open = {
    command: "vscode.open",
    title: "Open",
    arguments: [vscode.Uri.file(frame.file), { selection }],
  };
  return {
    label: frame.function,
    description: `${frame.place}  ${frame.source}`,
    tooltip: `${frame.file}:${frame.line}\n${frame.source}`,
    command: existsSync(frame.file) ? open : undefined,
  };
}

function groupItem(group: Group, open: boolean): Item {
  return {
    label: nameIn(group.mesh, group.ranks),
    description: group.name ? `${group.kind} ${group.name}: ${group.state}` : group.state,
    collapsibleState: group.frames.length === 0 ? None : open ? Expanded : Collapsed,
    children: group.frames.map(frameItem).reverse(),
  };
}

function topItems({ groups, others }: Stacks): Item[] {
  const rest: Item = {
    label: "Other threads, tasks and processes",
    collapsibleState: Collapsed,
    children: others.map((group) => groupItem(group, false)),
  };
  // The smallest groups come first, and they are the ones to look at.
  return [
    ...groups.map((group, index) => groupItem(group, index < 3)),
    ...(others.length ? [rest] : []),
  ];
}

export function registerStacks(): vscode.Disposable {
  const changed = new vscode.EventEmitter<void>();
  let items: Item[] = [];

  const view = vscode.window.createTreeView<Item>("viceroy.stacks", {
    treeDataProvider: {
      onDidChangeTreeData: changed.event,
      getTreeItem: (item) => item,
      getChildren: (item) => (item ? item.children : items),
    },
  });

  async function show(): Promise<void> {
    const controller = await currentController();
    if (controller === undefined) {
      return;
    }
    const stacks = await vscode.window.withProgress(
      { location: vscode.ProgressLocation.Window, title: "Reading stacks" },
      () => runJson<Stacks>("stacks", "--controller", `${controller}`),
    );
    items = topItems(stacks);
    view.description = `process ${controller} at ${new Date().toLocaleTimeString()}`;
    view.message = stacks.notes.join(" ");
    changed.fire();
    await vscode.commands.executeCommand("setContext", "viceroy.hasStacks", true);
    await vscode.commands.executeCommand("viceroy.stacks.focus");
  }

  return vscode.Disposable.from(
    view,
    changed,
    vscode.commands.registerCommand("viceroy.showStacks", show),
    // They would be taken for the new job's.
    vscode.debug.onDidStartDebugSession(() =>
      vscode.commands.executeCommand("setContext", "viceroy.hasStacks", false),
    ),
  );
}
