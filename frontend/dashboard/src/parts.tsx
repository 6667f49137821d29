// Pieces that several views use. What the program wrote only ever becomes text nodes.
import type { ComponentChildren, JSX } from "preact";
import { useLayoutEffect, useRef } from "preact/hooks";
import { type Actions, stateNamed, useDashboard } from "./context";
import type { Frame, Line, Location, Source, Sources } from "./data";
import { formatRanks, nameIn } from "./format";

export const UNREAD = "The output has not been read yet, as the controller does not answer.";

export function StateBadge({ name, total }: { name: string; total?: number }): JSX.Element {
  const { colour, meaning } = stateNamed(useDashboard().snapshot, name);
  return (
    <span class="badge" style={{ "--tone": colour }} title={meaning}>
      {total === undefined ? name : `${total.toLocaleString("en")} ${name}`}
    </span>
  );
}

/** Selects the first of the ranks. */
export function Ranks({ mesh, ranks }: { mesh: string; ranks: number[] }): JSX.Element {
  const { select } = useDashboard();
  return (
    <button class="link ranks" onClick={() => select({ mesh, rank: ranks[0] ?? 0 })}>
      {nameIn(mesh, ranks)}
    </button>
  );
}

export function Place(props: { at: Location; sources?: Sources; text?: string }): JSX.Element {
  const { snapshot, open } = useDashboard();
  const { at, sources } = props;
  const source = sources?.[at.file] ?? snapshot.sources[at.file];
  const text = props.text ?? `${source?.label ?? at.file}:${at.line}`;
  if (!source) {
    return <span class="dim">{text}</span>;
  }
  return (
    <button class="link place" title={at.file} onClick={() => open(at, sources)}>
      {text}
    </button>
  );
}

/** Text in which each place opens its source, and backticks mark code. */
export function Prose({ text, isCode }: { text: string; isCode?: boolean }): JSX.Element {
  const { places } = useDashboard().snapshot;
  const named = Object.keys(places).filter((place) => text.includes(place));
  const escaped = named.map((place) => place.replace(/[^\w]/g, "\\$&"));
  const pattern = new RegExp(`(?<![\\w/])(${escaped.join("|") || "(?!)"})(?!\\d)`);
  const linked = (part: string) =>
    part.split(pattern).map((piece, index) => {
      const at = index % 2 ? places[piece] : undefined;
      return at ? <Place at={at} text={piece} /> : piece;
    });
  const parts = isCode ? [text] : text.split(/`([^`]*)`/);
  return <>{parts.map((part, index) => (index % 2 ? <code>{part}</code> : linked(part)))}</>;
}

export function Excerpt(props: { source: Source; line: number; reach: number }): JSX.Element {
  const { source, line, reach } = props;
  const box = useRef<HTMLDivElement>(null);
  useLayoutEffect(() => {
    const current = box.current?.querySelector<HTMLElement>(".current");
    if (box.current && current) {
      box.current.scrollTop = current.offsetTop - box.current.clientHeight / 2;
    }
  }, [source.label, line]);
  const shown = Object.entries(source.lines).filter(([at]) => Math.abs(Number(at) - line) <= reach);
  return (
    <div class="excerpt" ref={box} tabIndex={reach > 5 ? 0 : undefined}>
      {shown.map(([at, text], index) => (
        <div
          key={at}
          class={Number(at) === line ? "current" : ""}
          data-after-gap={index > 0 && !(Number(at) - 1 in source.lines) ? "" : undefined}
        >
          <span class="number">{at}</span>
          {text}
        </div>
      ))}
      {!source.whole && <p class="dim">The rest is unknown: the file has changed, or is gone.</p>}
    </div>
  );
}

export function FrameRow(props: { frame: Frame; sources?: Sources }): JSX.Element {
  const { frame, sources } = props;
  const { snapshot } = useDashboard();
  const source = sources?.[frame.file] ?? snapshot.sources[frame.file];
  return (
    <div class={`frame ${source?.library === false ? "" : "library"}`}>
      <b>{frame.function}</b> <Place at={frame} sources={sources} text={frame.place} />{" "}
      <code>{frame.source}</code>
    </div>
  );
}

export function Lines({ lines, label }: { lines: Line[]; label?: (line: Line) => string }) {
  const box = useRef<HTMLDivElement>(null);
  const followsEnd = useRef(true);
  useLayoutEffect(() => {
    if (box.current && followsEnd.current) {
      box.current.scrollTop = box.current.scrollHeight;
    }
  }, [lines]);
  const onScroll = () => {
    const { scrollTop = 0, clientHeight = 0, scrollHeight = 0 } = box.current ?? {};
    followsEnd.current = scrollTop + clientHeight > scrollHeight - 20;
  };
  return (
    <div class="lines" role="log" aria-live="off" tabIndex={0} ref={box} onScroll={onScroll}>
      {lines.map((line) => (
        <div class={line.stream}>
          {label && (
            <span class="who" title={formatRanks(line.ranks)}>
              {label(line)}
            </span>
          )}
          <span>{line.text.replace(/\x1b\[[\d;?]*[A-Za-z]/g, "")}</span>
        </div>
      ))}
    </div>
  );
}

export function Status({ of }: { of: Pick<Actions, "busy" | "error"> }): JSX.Element {
  return (
    <span role="status" class={of.error ? "error" : "dim"}>
      {of.error || (of.busy && `${of.busy}…`)}
    </span>
  );
}

export function Empty({ children }: { children: ComponentChildren }): JSX.Element {
  return <p class="dim empty">{children}</p>;
}
