// The Meshes view: each mesh, its ranks grouped by state, and the ranks of a group.
import * as vscode from "vscode";
import { nameIn } from "../../dashboard/src/format";
import {
  activeSession,
  changedEvent,
  type Mesh,
  type Overview,
  type RankGroup,
  request,
} from "./protocol";

const refreshMs = 2000;
const nothing: Overview = { meshes: [], otherBreakpoints: [] };

const icons: Record<string, [icon: string, colour: string]> = {
  bad: ["error", "charts.red"],
  warn: ["warning", "charts.orange"],
  held: ["debug-pause", "charts.purple"],
  info: ["watch", "charts.blue"],
  good: ["play", "charts.green"],
};

function iconOf({ tone }: RankGroup): vscode.ThemeIcon {
  const [icon, colour] = icons[tone] ?? ["circle-outline", "icon.foreground"];
  return new vscode.ThemeIcon(icon, new vscode.ThemeColor(colour));
}

export interface MeshItem extends vscode.TreeItem {
  /** What the item's pause button pauses. */
  threadId?: number;
  children?: () => MeshItem[];
}

function groupItem(mesh: Mesh, group: RankGroup): MeshItem {
  const description = `${group.state} ${group.detail}`.trim();
  const isPaused = group.state === "paused";
  const isGone = ["dead", "no answer", "stopped"].includes(group.state);
  const rankItems = (): MeshItem[] =>
    group.ranks.map(({ rank, threadId, coordinates }) => ({
      label: `rank ${rank}`,
      description: coordinates,
      tooltip: `${nameIn(mesh.name, [rank])}: ${description}`,
      iconPath: iconOf(group),
      threadId,
      contextValue: isPaused || isGone ? undefined : "pausable",
      command: isPaused
        ? { command: "viceroy.show", title: "Show", arguments: [threadId] }
        : undefined,
    }));
  if (group.ranks.length === 1) {
    return { ...rankItems()[0], description };
  }
  return {
    id: `${mesh.threadId} ${description}`,
    label: group.label,
    description,
    iconPath: iconOf(group),
    collapsibleState: vscode.TreeItemCollapsibleState.Collapsed,
    children: rankItems,
  };
}

function meshItem(mesh: Mesh): MeshItem {
  return {
    id: `${mesh.threadId}`,
    // A torchrun script's mesh has no class, and goes unnamed.
    label: mesh.className ? mesh.name : mesh.shape,
    description: mesh.className && `${mesh.className} ${mesh.shape}`,
    iconPath: new vscode.ThemeIcon("server"),
    collapsibleState: vscode.TreeItemCollapsibleState.Expanded,
    contextValue: "pausable",
    threadId: mesh.threadId,
    children: () => mesh.groups.map((group) => groupItem(mesh, group)),
  };
}

function topItems({ meshes, otherBreakpoints }: Overview): MeshItem[] {
  const others: MeshItem = {
    id: "other breakpoints",
    label: "Breakpoints set elsewhere",
    collapsibleState: vscode.TreeItemCollapsibleState.Expanded,
    children: () =>
      otherBreakpoints.map(({ place, mesh, ranks, condition }) => ({
        label: place,
        description: [mesh, ranks, condition && `if ${condition}`].filter(Boolean).join(" "),
        iconPath: new vscode.ThemeIcon("debug-breakpoint"),
      })),
  };
  return [...meshes.map(meshItem), ...(otherBreakpoints.length ? [others] : [])];
}

export function registerMeshes(): vscode.Disposable {
  const changed = new vscode.EventEmitter<void>();
  let shown = nothing;
  let asking = false;
  let stale = false;

  const view = vscode.window.createTreeView<MeshItem>("viceroy.meshes", {
    treeDataProvider: {
      onDidChangeTreeData: changed.event,
      getTreeItem: (item) => item,
      getChildren: (item) => (item ? item.children?.() : topItems(shown)),
    },
  });

  // One request at a time, so that a slow cluster is not asked faster than it answers.
  async function refresh(): Promise<void> {
    stale = true;
    while (stale && !asking && view.visible) {
      [asking, stale] = [true, false];
      let latest = nothing;
      try {
        latest = activeSession() ? await request("viceroy/meshes", {}) : nothing;
        view.message = undefined;
      } catch (error) {
        view.message = (error as Error).message;
      }
      asking = false;
      if (JSON.stringify(latest) !== JSON.stringify(shown)) {
        shown = latest;
        changed.fire();
      }
    }
  }

  // Stops and deaths are announced. A rank that goes from idle to running is not.
  const timer = setInterval(() => void refresh(), refreshMs);
  return vscode.Disposable.from(
    view,
    changed,
    new vscode.Disposable(() => clearInterval(timer)),
    view.onDidChangeVisibility(refresh),
    vscode.debug.onDidChangeActiveDebugSession(refresh),
    vscode.debug.onDidReceiveDebugSessionCustomEvent(
      ({ event }) => event === changedEvent && refresh(),
    ),
    vscode.commands.registerCommand("viceroy.show", (threadId: number) =>
      request("viceroy/show", { threadId }),
    ),
    vscode.commands.registerCommand("viceroy.pause", ({ threadId }: Required<MeshItem>) =>
      request("pause", { threadId, singleThread: true }),
    ),
  );
}
