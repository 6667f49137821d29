#include "stacks/tree.hpp"

#include <algorithm>

namespace viceroy::stacks {
namespace {
/// "Thread-12 (work)" becomes "Thread-# (work)": ranks number their threads differently.
std::string without_numbers(const std::string& name) {
  std::string result;
  for (const char letter : name) {
    if (letter < '0' || letter > '9') {
      result += letter;
    } else if (!result.ends_with('#')) {
      result += '#';
    }
  }
  return result;
}
}  // namespace

int PrefixTree::add(int parent, const Frame& frame) {
  const auto [entry, fresh] = numbers_.try_emplace({parent, frame}, nodes_.size());
  if (fresh) nodes_.push_back(entry->first);
  return entry->second;
}

int PrefixTree::add(std::span<const Frame> frames) {
  int node = root;
  for (const Frame& frame : frames) node = add(node, frame);
  return node;
}

std::vector<Frame> PrefixTree::frames(int node) const {
  std::vector<Frame> found;
  for (; node != root; node = nodes_[node].parent) found.push_back(nodes_[node].frame);
  std::ranges::reverse(found);
  return found;
}

long Merged::Group::count(Rank rank) const {
  const auto more = repeats.find(rank);
  return ranks.contains(rank) + (more == repeats.end() ? 0 : more->second);
}

void Merged::add_stack(Rank rank, const Stack& stack, bool lead) {
  const bool running = stack.state == State::running;
  Group& group = groups[{.lead = lead,
                         .kind = lead ? Kind::thread : stack.kind,
                         .name = lead ? "" : without_numbers(stack.name),
                         .state = running ? State::waiting : stack.state,
                         .node = tree.add(stack.frames)}];
  if (running) group.running.insert(rank);
  if (group.ranks.contains(rank)) {
    ++group.repeats[rank];
    return;
  }
  group.ranks.insert(rank);
  for (const Local& local : stack.locals) group.locals[local].insert(rank);
}

void Merged::add_lead(Rank rank, const ProcStacks& proc, const Stack* lead) {
  const Stack idle{.state = proc.state == State::running ? State::waiting : proc.state};
  add_stack(rank, lead ? *lead : idle, true);
  for (const std::string& note : proc.notes) notes[note].insert(rank);
}

void Merged::add(Rank rank, const ProcStacks& proc, const Stack* lead) {
  add_lead(rank, proc, lead);
  for (const Stack& stack : proc.stacks) {
    // A child that runs no Python has no frames, and is still worth knowing of.
    const bool program = stack.kind == Kind::child && stack.tid == stack.pid && !stack.hosted;
    if (&stack != lead && (program || !stack.frames.empty())) add_stack(rank, stack, false);
  }
}

void Merged::merge(const Merged& other) {
  std::vector<int> renumbered;
  const auto here = [&](int node) { return node == PrefixTree::root ? node : renumbered.at(node); };
  for (const auto& [parent, frame] : other.tree.nodes())
    renumbered.push_back(tree.add(here(parent), frame));

  for (const auto& [their_key, theirs] : other.groups) {
    Key key = their_key;
    key.node = here(key.node);
    Group& group = groups[key];
    for (const Rank rank : theirs.ranks.ranks())
      if (const long more = group.count(rank) + theirs.count(rank) - 1) group.repeats[rank] = more;
    group.ranks.merge(theirs.ranks);
    group.running.merge(theirs.running);
    for (const auto& [local, ranks] : theirs.locals) group.locals[local].merge(ranks);
  }
  for (const auto& [note, ranks] : other.notes) notes[note].merge(ranks);
}
}  // namespace viceroy::stacks
