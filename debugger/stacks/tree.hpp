#pragma once
#include <map>
#include <span>
#include <string>
#include <vector>

#include "shape/rank_set.hpp"
#include "stacks/stack.hpp"

namespace viceroy::stacks {
using shape::Rank;
using shape::RankSet;

/// Stacks that share their outer frames. A node stands for the frames from the root to it.
class PrefixTree {
 public:
  static constexpr int root = -1;
  struct Node {
    int parent;  // Always before its children.
    Frame frame;
    auto operator<=>(const Node&) const = default;
  };

  int add(int parent, const Frame& frame);
  int add(std::span<const Frame> frames);
  const std::vector<Node>& nodes() const { return nodes_; }
  std::vector<Frame> frames(int node) const;

 private:
  std::vector<Node> nodes_;
  std::map<Node, int> numbers_;
};

/// The stacks of any number of ranks, each distinct one once. Agents build one each, and the order
/// in which those are merged makes no difference.
struct Merged {
  /// What stacks must share to be one group.
  struct Key {
    bool lead = true;  // Each rank's lead stack is in exactly one such group.
    Kind kind = Kind::thread;
    std::string name;  // With each number replaced by "#". Empty for a lead stack.
    /// Never `running`: a rank that polls would go from one group to another.
    State state = State::waiting;
    int node = PrefixTree::root;
    auto operator<=>(const Key&) const = default;
  };
  struct Group {
    RankSet ranks;
    RankSet running;
    std::map<Rank, long> repeats;  // How often a rank had this stack, beyond the first time.
    std::map<Local, RankSet> locals;

    long count(Rank rank) const;
  };

  PrefixTree tree;
  std::map<Key, Group> groups;
  std::map<std::string, RankSet> notes;

  /// Adds `lead`, one of the proc's stacks or null for an idle rank, and all the others but
  /// Viceroy's own threads.
  void add(Rank rank, const ProcStacks& proc, const Stack* lead);
  /// Adds just `lead`, as one sample of a profile.
  void add_lead(Rank rank, const ProcStacks& proc, const Stack* lead);
  void merge(const Merged& other);

 private:
  void add_stack(Rank rank, const Stack& stack, bool lead);
};
}  // namespace viceroy::stacks
