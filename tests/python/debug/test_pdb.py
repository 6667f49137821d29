import pytest

from viceroy import debug
from viceroy.actor import Actor, ActorError, current_rank, endpoint


def square(n):
    return n * n  # square


class Counter(Actor):
    @endpoint
    def count(self, limit=3):
        rank, total = current_rank().rank, 0
        breakpoint()
        total += 100  # bonus
        for index in range(limit):  # loop
            total += square(index)  # adds
        return total + rank  # returns


@pytest.fixture
def type_in(monkeypatch, capsys):
    """Types lines at the prompt, then ends the input. Returns what was shown after each."""

    def type_in(stopped, *lines, **options):
        remaining, shown = list(lines), []

        def read(prompt):
            shown.append(capsys.readouterr().out + prompt)
            if not remaining:
                raise EOFError
            return remaining.pop(0)

        monkeypatch.setattr("builtins.input", read)
        stopped.pdb(**options)
        assert not remaining, shown
        return dict(zip(["", *lines], [*shown, capsys.readouterr().out], strict=False))

    return type_in


@pytest.fixture
def counter(spawn):
    return spawn(Counter).slice(hosts=0, gpus=0)


def test_looking_stepping_and_changing(counter, type_in, line):
    pending = counter.count.call_one()
    shown = type_in(
        debug.wait(timeout=60),
        "list",
        "ll",
        "args",
        "whatis rank",
        "p nope",
        "pp [total + n for n in (1, 2)]",
        "display total",
        "n",
        "alias twice p 2 * %1",
        "twice total",
        "next;; step",
        "where",
        "up",
        "total = 1000",
        "down",
        "return",
        "retval",
        "until",
        "source square",
        "help",
        "run",
        "c",
    )
    assert shown[""].endswith(f"({line('bonus')})count()\n-> total += 100  # bonus\n(Pdb) ")
    assert f"{line('bonus')}  ->" in shown["list"] and "def count" in shown["ll"]
    assert "limit = 3" in shown["args"] and "<class 'int'>" in shown["whatis rank"]
    assert "*** NameError" in shown["p nope"]
    assert shown["pp [total + n for n in (1, 2)]"].startswith("[1, 2]")
    assert "display total: 100  [old: 0]" in shown["n"]
    assert shown["twice total"].startswith("200")
    assert f"({line('square')})square()" in shown["next;; step"]
    assert shown["where"].count("\n-> ") == 2
    assert "--Return--" in shown["return"] and shown["retval"].startswith("0")
    assert "def square" in shown["source square"]
    assert "tbreak" in shown["help"] and "compare EXPR" in shown["help"]
    assert "cannot restart" in shown["run"]
    assert pending.get(60) == 5 + 100


def test_jump_interact_and_debug(counter, type_in, line):
    pending = counter.count.call_one()
    shown = type_in(
        debug.wait(timeout=60),
        f"jump {line('loop')}",
        "interact",
        "for n in (1, 2):",
        "  print(n * limit)",
        "",
        "exit()",
        "debug square(4)",
        "s",
        "p n",
        "cont",
        "limit = 4",
        "detach",
    )
    assert shown["interact"].endswith(">>> ") and shown[""] == "3\n6\n>>> "
    assert shown["p n"] == "4\n((Pdb)) "
    assert "Still stopped: trainers rank 0" in shown["detach"]
    assert debug.paused().where()[0].line == line("loop")
    debug.resume()
    assert pending.get(60) == 14


def test_its_breakpoints_are_the_sessions(counter, type_in, line):
    pending = counter.count.call_one(9)
    type_in(debug.wait(timeout=60), f"b {line('adds')}, index > 1")
    (point,) = debug.list_breakpoints()
    n = point.id
    shown = type_in(
        debug.paused(),
        "tbreak square",
        "b",
        "ll",
        "c",
        f"ignore {n} 1",
        f"commands {n}",
        "p f'at {index}'",
        "end",
        "cont",
        f"condition {n} index == 7",
        "continue",
        f"disable {n}",
        f"clear {n}",
        "b 99999",
        "clear 99999",
        f"b {line('returns')}",
        "q",
    )
    assert "if index > 1" in shown["b"] and f"{line('adds')} B" in shown["ll"]
    assert "square()" in shown["c"] and f"Deleted breakpoint {n + 1}" in shown["c"]
    assert "'at 3'" in shown["cont"] and "'at 7'" in shown["continue"]
    assert "disabled" in shown[f"disable {n}"]
    assert "*** " in shown["b 99999"] and "no breakpoint 99999" in shown["clear 99999"]
    assert pending.get(60) == 304
    assert debug.list_breakpoints() == []


def test_commands_go_to_every_rank_and_equal_answers_fold(spawn, type_in, line):
    pending = spawn(Counter).count.call()
    shown = type_in(
        debug.wait(count=4, timeout=60),
        "p rank == 2",
        "n",
        "compare rank // 3",
        "attach gpus=1",
        "total = 0",
        "attach 9",
        "attach all",
        "c",
    )
    assert shown["p rank == 2"] == "[rank 2] True\n[ranks 0,1,3] False\n(Pdb ranks 0-3) "
    assert shown["n"].count(f"({line('loop')})count()") == 1
    assert "rank 3:    1\nranks 0-2: 0" in shown["compare rank // 3"]
    assert shown["attach gpus=1"].endswith("(Pdb ranks 1,3) ")
    assert "out of range" in shown["attach 9"]
    assert list(pending.get(60).values()) == [105, 6, 107, 8]


def test_one_rank_of_several_and_a_post_mortem_after_continue(spawn, type_in):
    pending = spawn(Counter).slice(hosts=0).count.call()
    stopped = debug.wait(count=2, timeout=60)
    with pytest.raises(ValueError, match="not among the stopped"):
        stopped.pdb(rank=3)
    shown = type_in(stopped, "limit = None", "b 1, False", "c", "p total", "q", rank=1)
    assert "exception: TypeError" in shown["c"] and shown["p total"].startswith("100")
    assert debug.paused().ranks == [0]
    debug.resume()
    with pytest.raises(ActorError, match="TypeError"):
        pending.get(60)
