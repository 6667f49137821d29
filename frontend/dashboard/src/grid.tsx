// Every rank as a square, by host.
import type { JSX } from "preact";
import { useId, useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";
import { stateNamed, useDashboard } from "./context";
import type { Measure, Mesh, Snapshot } from "./data";
import { MEASURES, count, formatMeasure, groupBy } from "./format";

const MOST_NUMBERED = 128;
const MOST_OF_MIDDLE_SIZE = 1024;
const MOST_NAMED_HOSTS = 32;
/** charts.css has a class for each. */
const SHADES = 10;

/** The latest value on each of the mesh's ranks, in their order. */
export function latest(snapshot: Snapshot, mesh: Mesh, name: string): Measure[] {
  if (name === "cpu") {
    return mesh.cpu;
  }
  const vitals = snapshot.vitals.find((each) => each.mesh === mesh.name);
  const byRank = new Map(vitals?.ranks.map((rank, row) => [rank, vitals.latest[name]?.[row]]));
  return mesh.ranks.map((rank) => byRank.get(rank) ?? null);
}

interface Look {
  classes: string;
  mark: string;
  text: string;
}

/** How each square looks, and for a measure the two ends of its scale. */
function looks(snapshot: Snapshot, mesh: Mesh, by: string): [Look[], number[]] {
  if (by === "state") {
    const ofState = (text: string) => {
      const { mark } = stateNamed(snapshot, text);
      return { classes: mark && "marked", mark, text };
    };
    return [mesh.states.map(ofState), []];
  }
  const values = latest(snapshot, mesh, by);
  const finite = values.filter((value) => typeof value === "number");
  const low = finite.reduce((a, b) => Math.min(a, b), Infinity);
  const high = finite.reduce((a, b) => Math.max(a, b), -Infinity);
  const found = values.map((value) => {
    const text = formatMeasure(by, value);
    if (typeof value !== "number") {
      return {
        classes: value === null ? "unknown" : "marked broken",
        mark: value ? "!" : "",
        text,
      };
    }
    const share = high > low ? (value - low) / (high - low) : 0.5;
    return { classes: `shade-${Math.round(share * (SHADES - 1))}`, mark: "", text };
  });
  return [found, finite.length ? [low, high] : []];
}

function MeshGrid({ mesh, by }: { mesh: Mesh; by: string }): JSX.Element {
  const { snapshot, selected, select } = useDashboard();
  const box = useRef<HTMLDivElement>(null);
  const layout = useMemo(() => `${mesh.ranks.join()} ${mesh.hosts.join()}`, [mesh]);
  const hosts = useMemo(() => groupBy([...mesh.ranks.keys()], (at) => mesh.hosts[at]), [layout]);
  const [all, scale] = useMemo(() => looks(snapshot, mesh, by), [snapshot, mesh, by]);
  const isFew = mesh.ranks.length <= MOST_NUMBERED;
  const ownId = useId();
  const idOf = (rank: number) => `${ownId}-${rank}`;

  // The squares are made once. Thousands are coloured far faster by hand than by drawing them again.
  const squares = useMemo(
    () =>
      [...hosts].map(([host, indices]) => (
        <div class="host" role="group" aria-label={host} key={host}>
          {hosts.size <= MOST_NAMED_HOSTS && <span class="dim">{host}</span>}
          <div style={{ "--across": Math.min(indices.length, hosts.size > 1 && !isFew ? 4 : 16) }}>
            {indices.map((at) => (
              <i id={idOf(mesh.ranks[at] ?? 0)} role="option" data-rank={mesh.ranks[at]}>
                {isFew && mesh.ranks[at]}
              </i>
            ))}
          </div>
        </div>
      )),
    [hosts],
  );
  const painted = useRef(new WeakMap<HTMLElement, { classes: string; state: string }>());
  useLayoutEffect(() => {
    const order = [...hosts.values()].flat();
    box.current?.querySelectorAll("i").forEach((square, index) => {
      const at = order[index] ?? 0;
      const [rank, state = "", look] = [mesh.ranks[at], mesh.states[at], all[at] as Look];
      const before = painted.current.get(square);
      if (before?.state !== state) {
        square.style.setProperty("--tone", stateNamed(snapshot, state).colour);
      }
      if (before?.classes !== look.classes) {
        square.className = look.classes;
      }
      if (isFew) {
        square.dataset.mark = look.mark;
      }
      square.ariaLabel = `rank ${rank}: ${look.text}`;
      painted.current.set(square, { classes: look.classes, state });
    });
  }, [hosts, all]);
  const onPointerOver = (event: PointerEvent) => {
    const square = event.target as HTMLElement;
    const at = mesh.ranks.indexOf(Number(square.dataset.rank));
    if (at >= 0) {
      square.title = `rank ${mesh.ranks[at]} on ${mesh.hosts[at]}: ${all[at]?.text}`;
    }
  };
  const current = selected?.mesh === mesh.name ? selected.rank : undefined;
  useLayoutEffect(() => {
    const square = box.current?.querySelector(`[data-rank="${current}"]`);
    square?.setAttribute("aria-selected", "true");
    return () => square?.removeAttribute("aria-selected");
  }, [current, squares]);

  const onClick = (event: MouseEvent) => {
    const { rank } = (event.target as HTMLElement).dataset;
    if (rank !== undefined) {
      select({ mesh: mesh.name, rank: Number(rank) });
    }
  };
  const onKeyDown = (event: KeyboardEvent) => {
    const at = mesh.ranks.indexOf(current ?? -1);
    const perHost = hosts.get(mesh.hosts[at])?.length ?? 1;
    const jump = hosts.size > 1 ? perHost : 16;
    const marked = [...all.keys()].filter((index) => all[index]?.mark);
    const to = {
      ArrowLeft: at - 1,
      ArrowRight: at + 1,
      ArrowUp: at - jump,
      ArrowDown: at < 0 ? 0 : at + jump,
      Home: 0,
      End: Infinity,
      n: marked.find((index) => index > at) ?? marked[0],
    }[event.key];
    if (to !== undefined && !event.ctrlKey && !event.metaKey && !event.altKey) {
      event.preventDefault();
      const rank = mesh.ranks[Math.min(Math.max(to, 0), mesh.ranks.length - 1)] ?? 0;
      select({ mesh: mesh.name, rank });
      box.current?.querySelector(`[data-rank="${rank}"]`)?.scrollIntoView({ block: "nearest" });
    }
  };
  const size = `${count(mesh.ranks.length, "rank")} on ${count(hosts.size, "host")}`;
  return (
    <>
      <div class="heading">
        <span>
          {mesh.name !== "ranks" && <b>{mesh.name} </b>}
          <span class="dim">{size}</span>
        </span>
        {scale.length > 0 && (
          <span class="end scale">
            {formatMeasure(by, scale[0])} <i /> {formatMeasure(by, scale[1])}
          </span>
        )}
      </div>
      <div
        class={`grid ${isFew ? "few" : "many"} by-${by}`}
        role="listbox"
        aria-label={`Ranks of ${mesh.name}`}
        aria-activedescendant={current === undefined ? undefined : idOf(current)}
        style={mesh.ranks.length > MOST_OF_MIDDLE_SIZE ? { "--side": "6px" } : undefined}
        tabIndex={0}
        ref={box}
        onClick={onClick}
        onPointerOver={onPointerOver}
        onKeyDown={onKeyDown}
      >
        {squares}
      </div>
    </>
  );
}

export function Grid(): JSX.Element | null {
  const { snapshot } = useDashboard();
  const [by, setBy] = useState("state");
  const measured = useMemo(
    () =>
      Object.entries(MEASURES).filter(([name]) =>
        snapshot.meshes.some((mesh) => latest(snapshot, mesh, name).some((each) => each !== null)),
      ),
    [snapshot],
  );
  if (!snapshot.meshes.length) {
    return null;
  }
  return (
    <section aria-label="Ranks">
      <div class="heading">
        <h2>Ranks</h2>
        <label class="end">
          Colour by{" "}
          <select value={by} onChange={(event) => setBy(event.currentTarget.value)}>
            <option value="state">State</option>
            {measured.map(([name, { label }]) => (
              <option value={name}>{label}</option>
            ))}
          </select>
        </label>
      </div>
      {snapshot.meshes.map((mesh) => (
        <MeshGrid key={mesh.name} mesh={mesh} by={by} />
      ))}
    </section>
  );
}
