#include "stacks/reader.hpp"

#include <gtest/gtest.h>
#include <spawn.h>
#include <sys/ptrace.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <set>
#include <thread>

#include "os/error.hpp"
#include "os/fd.hpp"

namespace viceroy::stacks {
namespace {
using namespace std::chrono_literals;

/// "outer inner", of the Python frames.
std::string functions(const Stack& stack) {
  std::string text;
  for (const Frame& frame : stack.frames)
    if (!frame.native) text += (text.empty() ? "" : " ") + frame.function;
  return text;
}

const Stack* find_stack(const ProcStacks& proc, const std::string& ending) {
  for (const Stack& stack : proc.stacks)
    if (functions(stack).ends_with(ending)) return &stack;
  return nullptr;
}

/// A Python program. Its standard input never delivers, so `os.read(0, 1)` blocks it.
class Child {
 public:
  explicit Child(const std::string& source) {
    auto [input, feed] = os::make_pipe();
    feed_ = std::move(feed);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, input.get(), 0);
    const std::string program = "import os, sys" + source;
    std::array<const char*, 5> words{"python", "-S", "-c", program.c_str(), nullptr};
    errno =
        posix_spawnp(&pid_, words[0], &actions, nullptr, const_cast<char**>(words.data()), environ);
    posix_spawn_file_actions_destroy(&actions);
    os::check(-errno, "starting python");
  }
  Child(const Child&) = delete;
  ~Child() {
    kill(pid_, SIGKILL);
    while (waitpid(pid_, nullptr, 0) > 0) continue;
  }

  pid_t pid() const { return pid_; }
  ProcStacks read(const Options& options = {}) const { return read_procs({&pid_, 1}, options)[0]; }

  template <typename Condition>
  ProcStacks read_when(Condition holds, Options options = {}) const {
    options.timeout = 60s;
    for (const auto end = std::chrono::steady_clock::now() + 60s;;) {
      ProcStacks proc = read(options);
      if (holds(proc)) return proc;
      if (proc.state == State::dead || std::chrono::steady_clock::now() > end)
        throw std::runtime_error("the child never got there");
      std::this_thread::sleep_for(10ms);
    }
  }

  /// The stack that ends in those functions, once there is one in that state.
  Stack reach(const std::string& ending, State state = State::waiting,
              const Options& options = {}) const {
    const auto there = [&](const ProcStacks& proc) {
      return find_stack(proc, ending) && find_stack(proc, ending)->state == state;
    };
    return *find_stack(read_when(there, options), ending);
  }

 private:
  os::Fd feed_;
  pid_t pid_ = 0;
};

const char* const blocked = R"(
class Trainer:
    def step(self):
        x = (1 +
             len(sorted([1], key=block)))
def block(_):
    os.read(0, 1)
Trainer().step()
)";

TEST(Reader, GivesFunctionsAndLinesOutermostFirst) {
  const std::vector<Frame> expected{
      {"<module>", "<string>", 8}, {"Trainer.step", "<string>", 5}, {"block", "<string>", 7}};
  EXPECT_EQ(Child(blocked).reach("block").frames, expected);
}

TEST(Reader, ReadsAStoppedProcessAndLeavesItStopped) {
  const Child child(blocked);
  child.reach("block");
  kill(child.pid(), SIGSTOP);
  EXPECT_TRUE(child.reach("block", State::stopped, {.native = true}).frames.back().native);
  EXPECT_EQ(child.reach("block", State::stopped).frames.size(), 3);
  kill(child.pid(), SIGCONT);
  child.reach("block");
}

TEST(Reader, InterleavesNativeFrames) {
  const Child child(R"(
import ctypes
libc = ctypes.CDLL(None)
@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)
def compare(a, b):
    libc.pause()
def sort():
    libc.qsort((ctypes.c_int * 2)(), 2, 4, compare)
sort()
)");
  child.reach("sort compare");
  std::string order;
  for (const Frame& frame : child.reach("sort compare", State::waiting, {.native = true}).frames) {
    EXPECT_EQ(frame.function.find("_PyEval"), std::string::npos);
    for (const char* name : {"<module>", "qsort", "sort", "compare", "pause"}) {
      if (frame.function.find(name) == std::string::npos) continue;
      if (!order.ends_with(name)) order += std::string(" ") + name;
      break;
    }
  }
  EXPECT_TRUE(order.starts_with(" <module> sort qsort")) << order;
  EXPECT_TRUE(order.ends_with(" compare pause")) << order;
}

TEST(Reader, SkipsNativeFramesWhileADebuggerIsAttached) {
  const Child child(blocked);
  child.reach("block");
  ASSERT_EQ(ptrace(PTRACE_SEIZE, child.pid(), nullptr, nullptr), 0);
  const ProcStacks proc = child.read({.native = true});
  EXPECT_EQ(proc.stacks.at(0).frames.size(), 3);
  EXPECT_NE(proc.notes.at(0).find("a debugger is attached"), std::string::npos);
}

TEST(Reader, TellsKeepingTheGilFromRunningPython) {
  Child("\ndef spin(): sum(range(10**18))\nspin()").reach("spin", State::holding_gil);
  Child("\nimport ctypes\ndef nap(): ctypes.PyDLL(None).pause()\nnap()")
      .reach("nap", State::holding_gil);
  for (const std::string body : {"pass", "n = (n + 1) % 7"}) {
    const Child child("\ndef loop(n):\n  while True: " + body + "\nloop(0)");
    child.reach("loop", State::running);
    for (int look = 0; look < 10; ++look)
      EXPECT_EQ(child.read().stacks.at(0).state, State::running);
  }
}

ProcStacks read_recursion(int depth) {
  const Child child(R"(
sys.setrecursionlimit(99_000)
def bottom(): os.read(0, 1)
def down(n): down(n - 1) if n > 1 else bottom()
down()" + std::to_string(depth) +
                    ")");
  return child.read_when([](const ProcStacks& proc) { return find_stack(proc, "bottom"); });
}

TEST(Reader, ReadsDeepRecursionAndSaysWhenItCutsIt) {
  const ProcStacks whole = read_recursion(10'000), cut = read_recursion(60'000);
  EXPECT_EQ(whole.stacks.at(0).frames.size(), 10'002);
  EXPECT_EQ(whole.notes.size(), 0);
  EXPECT_EQ(cut.stacks.at(0).frames.size(), 50'000);
  EXPECT_EQ(cut.notes.size(), 1);
}

TEST(Reader, DecodesEveryWidthOfString) {
  const Child child(R"(
source = "def caf\xe9(): \u8a13\u7df4()\ndef \u8a13\u7df4(): os.read(0, 1)\ncaf\xe9()\n"
exec(compile(source, "/gone/\U0001f680\udcff.py", "exec"))
)");
  EXPECT_EQ(child.reach("café 訓練").frames.back().file, "/gone/🚀\\udcff.py");
}

TEST(Reader, GivesShortValues) {
  const Child child(R"(
class Model: pass
def hold(step, big=2**64, negative=-2**40, rate=1e-3, whole=2.0, name="it's\n", long="x" * 99,
         shape=(2,), rows=list(range(9)), config={"lr": None, 1: [True]}, blob=b"abc", seen={1}):
    model = Model()
    unbound = lambda: step
    del unbound
    os.read(0, 1)
for epoch in [3]: hold(7)
)");
  std::string text;
  for (const Local& local : child.reach("hold", State::waiting, {.locals = true}).locals)
    text += local.name + "=" + local.value + "; ";
  EXPECT_EQ(
      text,
      "epoch=3; step=7; big=<int of over 63 bits>; negative=-1099511627776; rate=0.001; whole=2.0; "
      "name='it\\'s\\n'; long='" +
          std::string(60, 'x') +
          "'...; shape=(2,); rows=[0, 1, 2, 3, 4, 5, ... 3 more]; "
          "config={'lr': None, 1: [True]}; blob=<bytes of 3>; seen=<set of 1>; model=<Model>; ");
}

TEST(Reader, FindsThreadsTasksAndDescendants) {
  const Child child(R"(
import asyncio, subprocess, threading
def helper(): os.read(0, 1)
def forked(): os.read(0, 1); os._exit(0)
async def rows():
    await asyncio.Event().wait()
    yield
async def consume():
    async for row in rows(): pass
async def main():
    first = asyncio.create_task(consume(), name="consumer")
    second = asyncio.tasks._PyTask(asyncio.sleep(999))
    await first
if not os.fork():
    cat = subprocess.Popen("cat")
    forked()
threading.Thread(target=helper, name="prefetch").start()
asyncio.run(main())
)");
  const ProcStacks proc = child.read_when([](const ProcStacks& proc) {
    return find_stack(proc, "helper") && find_stack(proc, "forked") && find_stack(proc, "sleep");
  });
  std::set<std::string> found;
  for (const Stack& stack : proc.stacks) {
    if (stack.kind == Kind::task) {
      EXPECT_EQ(stack.tid, child.pid());
      found.insert(stack.name + ": " + functions(stack));
    } else {
      found.insert((stack.kind == Kind::child ? "child " : "") + stack.name);
    }
  }
  EXPECT_EQ(found, (std::set<std::string>{"MainThread", "prefetch", "child python", "child cat",
                                          "Task-1: main", "Task-1: sleep",
                                          "consumer: consume rows Event.wait"}));
}

TEST(Reader, NeverGivesAStackThatDidNotExist) {
  // Each chain reuses the other's memory, and `os.stat` keeps letting go of the GIL.
  const Child child(R"(
def a2(): yield 1
def a1(_): return sum(a2())
def a(): max([1], key=a1)
def b2(): os.stat("/")
def b1(): b2()
def b(): b1()
def loop():
    while True:
        a()
        b()
        exec("def c(): pass\nc()\n", {})
loop()
)");
  child.read_when([](const ProcStacks& proc) { return find_stack(proc, "b2"); }, {.quick = true});
  const std::set<std::string> possible{"",           "10 a",        "10 a a1",
                                       "10 a a1 a2", "11 b",        "11 b b1",
                                       "11 b b1 b2", "12 <module>", "12 <module> c"};
  std::set<std::string> seen;
  for (int look = 0; look < 20'000 && (look < 2'000 || seen.size() < 5); ++look) {
    Stack stack = child.read({.quick = true, .timeout = 60s}).stacks.at(0);
    ASSERT_TRUE(functions(stack).starts_with("<module> loop")) << functions(stack);
    const std::string line = std::to_string(stack.frames[1].line);
    stack.frames.erase(stack.frames.begin(), stack.frames.begin() + 2);
    const std::string inner = stack.frames.empty() ? "" : line + " " + functions(stack);
    ASSERT_TRUE(possible.contains(inner)) << inner;
    seen.insert(inner);
  }
  EXPECT_GE(seen.size(), 5);
}

TEST(Reader, SurvivesAProcessFromStartToExit) {
  for (const bool native : {false, true}) {
    const Child child(R"(
import threading
for _ in range(100): threading.Thread(target=os.stat, args=["/"]).start()
)");
    while (child.read({.native = native, .locals = true}).state != State::dead) continue;
    siginfo_t end{};
    ASSERT_EQ(waitid(P_PID, child.pid(), &end, WEXITED | WNOWAIT), 0);
    EXPECT_EQ(end.si_code, CLD_EXITED);
    EXPECT_EQ(end.si_status, 0);
  }
}

TEST(Reader, LosesNoSignalToAHold) {
  // Real-time signals queue, so each one sent must write one byte.
  const Child child(R"(
import signal
r, w = os.pipe2(os.O_NONBLOCK)
signal.set_wakeup_fd(w)
signal.signal(signal.SIGRTMIN, lambda *_: None)
def done(): os.read(0, 1)
def count(n):
    while n < 300:
        try: n += len(os.read(r, 999))
        except BlockingIOError: pass
    done()
count(0)
)");
  child.read_when([](const ProcStacks& proc) { return find_stack(proc, "count"); });
  for (int sent = 0; sent < 300; ++sent) {
    kill(child.pid(), SIGRTMIN);
    child.read({.quick = true});
  }
  child.reach("done");
}
}  // namespace
}  // namespace viceroy::stacks
