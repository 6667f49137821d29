import type { JSX } from "preact";
import { useMemo, useState } from "preact/hooks";
import { useDashboard } from "./context";
import { count, nameIn, parseRanks } from "./format";
import { Empty, Lines, UNREAD } from "./parts";

export function Logs(): JSX.Element {
  const { logs: read, meshes } = useDashboard().snapshot;
  const logs = read ?? [];
  const [filter, setFilter] = useState({ text: "", ranks: "", stream: "", mesh: "" });
  const bind = (name: keyof typeof filter) => ({
    value: filter[name],
    onInput: ({ currentTarget }: { currentTarget: { value: string } }) =>
      setFilter((old) => ({ ...old, [name]: currentTarget.value })),
  });
  const isWanted = parseRanks(filter.ranks);
  const lines = useMemo(
    () =>
      logs.filter(
        (line) =>
          line.text.toLowerCase().includes(filter.text.toLowerCase()) &&
          [line.stream, ""].includes(filter.stream) &&
          [line.mesh, ""].includes(filter.mesh) &&
          (!isWanted || line.ranks.some(isWanted)),
      ),
    [read, filter],
  );
  return (
    <section class="logs">
      <div class="heading">
        <input type="search" aria-label="Text" placeholder="Text" {...bind("text")} />
        <input
          aria-label="Ranks"
          placeholder="Ranks, such as 0-3,7"
          aria-invalid={!isWanted}
          {...bind("ranks")}
        />
        <select aria-label="Stream" {...bind("stream")}>
          <option value="">Both streams</option>
          <option>stdout</option>
          <option>stderr</option>
        </select>
        {meshes.length > 1 && (
          <select aria-label="Mesh" {...bind("mesh")}>
            <option value="">Every mesh</option>
            {meshes.map((mesh) => (
              <option>{mesh.name}</option>
            ))}
          </select>
        )}
        <span role="status" class={`end ${isWanted ? "dim" : "error"}`}>
          {isWanted
            ? `${lines.length} of the last ${count(logs.length, "line")}`
            : "Write ranks like 0-3,7"}
        </span>
      </div>
      {lines.length ? (
        <Lines lines={lines} label={(line) => nameIn(line.mesh, line.ranks)} />
      ) : (
        <Empty>
          {logs.length ? "No line matches." : read ? "No rank has printed anything." : UNREAD}
        </Empty>
      )}
    </section>
  );
}
