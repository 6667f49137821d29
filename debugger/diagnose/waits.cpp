// Builds the graph. waits_in_words.cpp describes it.
#include "diagnose/waits.hpp"

#include <ranges>
#include <set>

#include "diagnose/words.hpp"

namespace viceroy::diagnose {
namespace {
/// The node that waits for what an entry stands for, if that is still there.
std::optional<Node> owner_of(const Proc& proc, const Entry& entry) {
  return is_autograds(entry) ? lead_of(proc) : find_thread(proc, entry.thread);
}

/// Whether the thread is still on the line that issued the entry.
bool is_in(const Job& job, const Thread& thread, const Entry& entry) {
  const std::vector<Frame>& site = job.site(entry).frames;
  return !site.empty() && std::ranges::count(thread.frames, site[0].place, &Frame::place) > 0;
}

/// Of a node's collectives in progress, the one that it is held in. Asynchronous work holds nobody
/// who has gone on to something else.
const Entry* holding(const Job& job, const Node& node, const std::vector<const Entry*>& pending) {
  if (node.thread == nullptr || pending[0]->on_device) return pending[0];
  const Thread& thread = *node.thread;
  for (const Entry* entry : std::views::reverse(pending))
    if (is_in(job, thread, *entry)) {
      const auto is_ahead = [&](const Entry* other) {
        return other->subject == entry->subject && is_transfer(*other) == is_transfer(*entry);
      };
      return *std::ranges::find_if(pending, is_ahead);
    }
  constexpr std::array elsewhere{Doing::sleeping, Doing::pacing,  Doing::locking, Doing::loading,
                                 Doing::waiting,  Doing::storing, Doing::exiting};
  return thread.awaits != 0 || std::ranges::count(elsewhere, doing_of(thread)) > 0 ? nullptr
                                                                                   : pending[0];
}

/// For each node, the entry of `ring` that holds it, or else the first of the failures that it
/// ended with.
std::map<Node, const Entry*> held_in(const Job& job, const Proc& proc,
                                     const std::vector<Entry>& ring) {
  std::map<Node, std::vector<const Entry*>> pending;
  std::map<Node, const Entry*> held;
  for (const Entry& entry : ring) {
    if (entry.state == State::finished && !held.empty())
      held.erase(owner_of(proc, entry).value_or(lead_of(proc)));
    if (entry.state != State::waiting && entry.state != State::failed) continue;
    const std::optional<Node> owner = owner_of(proc, entry);
    if (entry.state == State::failed)
      held.try_emplace(owner.value_or(lead_of(proc)), &entry);
    else if (!is_transfer(entry) || entry.on_device || (owner && is_busy(*owner)))
      pending[owner.value_or(lead_of(proc))].push_back(&entry);
  }
  for (const auto& [node, entries] : pending) {
    const bool is_making = &ring == &proc.ledger.groups;
    if (const Entry* entry = is_making ? entries[0] : holding(job, node, entries))
      held[node] = entry;
  }
  return held;
}

/// The node of `proc` that should answer `wait`: a thread with the waiter's name that has used the
/// group, or else the last one that did. A proc's worker stands in for one that is not known.
Node counterpart(const Job& job, const Proc& proc, const Wait& wait) {
  if (proc.threads.empty()) return lead_of(proc);
  const Entry& awaited = *wait.entry;
  std::optional<Node> latest;
  for (const Entry& entry : std::views::reverse(proc.ledger.collectives)) {
    if (is_transfer(entry) != is_transfer(awaited) || job.process_group_of(proc, entry) != wait.pg)
      continue;
    if (is_transfer(entry) && entry.name.view() == awaited.name.view()) continue;
    const std::optional<Node> owner = owner_of(proc, entry);
    const bool are_actors = owner && owner->actor != nullptr && wait.waiters[0].actor != nullptr;
    if (are_actors || (owner && entry.thread_name.view() == awaited.thread_name.view()))
      return *owner;
    if (!latest) latest = owner;
  }
  if (wait.waiters[0].is_side_thread())
    for (const Thread& thread : proc.threads)
      if (thread.name == wait.waiters[0].thread->name) return {proc, thread};
  return latest.value_or(lead_of(proc));
}

/// Whether `other` is at the other end of a transfer with global rank `rank`.
bool answers(const Job& job, const Proc& other, const Wait& wait, Rank rank) {
  return std::ranges::any_of(other.ledger.collectives, [&](const Entry& entry) {
    return entry.state == State::waiting && is_transfer(entry) &&
           entry.name.view() != wait.entry->name.view() && entry.sequence == wait.entry->sequence &&
           (entry.peer == rank || entry.peer < 0) && job.process_group_of(other, entry) == wait.pg;
  });
}

bool has_users_frames(const Thread& thread) {
  return std::ranges::any_of(thread.frames, &Frame::users);
}

/// The join that the node's own stack shows.
std::optional<Join> find_join(const Node& node) {
  const Proc& proc = *node.proc;
  const Thread& thread = *node.thread;
  if (doing_of(thread) == Doing::loading) {
    // A worker with nothing to do waits in torch's code, with none of the user's below it.
    for (const Thread& child : proc.children)
      if (!node.is_child() && has_users_frames(child) && !progresses(child))
        return Join{Join::Kind::batch, {proc, child}};
    return std::nullopt;
  }
  if (thread.awaits != 0 && !thread.moved) {
    for (const auto* others : {&proc.threads, &proc.children})
      if (const auto other = std::ranges::find(*others, thread.awaits, &Thread::id);
          other != others->end())
        return Join{Join::Kind::join, {proc, *other}};
  }
  if (node.is_child() || doing_of(thread) != Doing::exiting) return std::nullopt;
  const Thread* slowest = nullptr;
  for (const Thread& other : proc.threads)
    if (!other.daemon && &other != &thread && (slowest == nullptr || !progresses(other)))
      // An executor's idle thread ends as soon as it is asked to.
      if (slowest == nullptr || has_users_frames(other)) slowest = &other;
  if (slowest == nullptr) return std::nullopt;
  return Join{Join::Kind::exit, {proc, *slowest}};
}
}  // namespace

Waits::Waits(const Job& job) : job_(&job) {
  // An owner that is paused or holds its GIL still serves its buffers, and a dead one is an error.
  std::map<Address, Node> halted;
  for (const Proc& proc : job.procs()) {
    for (const Actor& actor : proc.actors) actors_[{actor.mesh_id, actor.rank}] = {proc, &actor};
    if (proc.frozen || !proc.unreachable.empty())
      halted[{proc.proc_mesh_id, proc.proc_rank}] = lead_of(proc);
  }
  std::vector<std::pair<Node, const Entry*>> listeners;
  for (const Proc& proc : job.procs()) {
    if (is_lost(proc)) continue;
    for (const Actor& actor : proc.actors) {
      add_rdma({proc, &actor}, halted);
      add_call({proc, &actor});
    }
    auto collectives = held_in(job, proc, proc.ledger.collectives);
    for (const auto& [node, making] : held_in(job, proc, proc.ledger.groups))
      if (making->state == State::waiting || !collectives.contains(node))
        add_communication(node, *making, true);
    for (const auto& [node, entry] : collectives)
      if (is_transfer(*entry) && node.is_side_thread())
        listeners.emplace_back(node, entry);
      else
        add_communication(node, *entry, false);
    add_joins(proc);
  }
  add_listeners(listeners);
  for (Wait& wait : waits_)
    if (wait.pg != nullptr) find_missing(wait);
  add_stores();
  for (const Wait& wait : waits_)
    for (const Node& node : wait.missing) missed_by_.emplace(node.proc, &wait);
}

void Waits::add_call(const Node& node) {
  const std::optional<Call>& call = node.actor->call;
  if (!call) return;
  Wait& wait = waits_.emplace_back(Wait::Kind::call, nullptr, nullptr, Nodes{node});
  wait.seconds = call->seconds;
  wait_of_[node] = &wait;
  if (wait.seconds < job_->evidence().patience) return;
  for (const Rank rank : call->ranks.ranks())
    if (actors_.contains({call->mesh_id, rank}))
      wait.missing.push_back(actors_.at({call->mesh_id, rank}));
}

void Waits::add_rdma(const Node& node, const std::map<Address, Node>& halted) {
  Wait wait{.kind = Wait::Kind::rdma, .waiters = {node}};
  for (const Entry* entry : awaited_transfers(*node.proc, *node.actor)) {
    const auto owner = halted.find({entry->sequence, entry->peer});
    if (wait.entry == nullptr || (wait.missing.empty() && owner != halted.end()))
      wait.entry = entry;
    if (owner != halted.end()) wait.missing.push_back(owner->second);
  }
  if (wait.entry == nullptr) return;
  wait.seconds = node.proc->now - wait.entry->begun;
  // While its owners can answer, a transfer is work.
  if (wait.seconds >= (wait.missing.empty() ? kLongPatience : job_->evidence().patience))
    wait_of_[node] = &waits_.emplace_back(std::move(wait));
}

void Waits::add_communication(const Node& node, const Entry& entry, bool is_making) {
  const ProcessGroup* pg = job_->process_group_of(*node.proc, entry);
  if (pg == nullptr || wait_of_.contains(node)) return;
  Wait::Kind kind = is_transfer(entry) ? Wait::Kind::transfer : Wait::Kind::collective;
  if (is_making) kind = Wait::Kind::making;
  Wait* alone = nullptr;
  Wait*& wait =
      kind == Wait::Kind::transfer ? alone : shared_[{pg, is_making ? 0 : entry.sequence}];
  const bool over = entry.state == State::failed;
  if (wait == nullptr) wait = &waits_.emplace_back(Wait{kind, &entry, pg, {}, {}, 0, over});
  wait->waiters.push_back(node);
  wait->over &= over;
  wait->seconds = std::max(wait->seconds, (over ? entry.ended : node.proc->now) - entry.begun);
  wait_of_[node] = wait;
}

void Waits::add_join(const Node& node, const Join& join) {
  if (!wait_of_.contains(node) && end_of(join.target) != node) joins_.try_emplace(node, join);
}

void Waits::add_joins(const Proc& proc) {
  if (proc.threads.empty() && proc.children.empty()) return;
  Nodes nodes;
  for (const Actor& actor : proc.actors) nodes.emplace_back(proc, &actor);
  for (const auto* others : {&proc.threads, &proc.children})
    for (const Thread& thread : *others) nodes.emplace_back(proc, thread);
  for (const Node& node : nodes)
    if (const std::optional<Join> join = find_join(node)) add_join(node, *join);

  // Nothing says who will release a lock or fill a queue. If a thread beside it is held by other
  // procs, it is most likely that one.
  const auto held = std::ranges::find_if(nodes, [&](const Node& node) {
    return wait_of_.contains(node) && wait_of_.at(node)->pg != nullptr && !wait_of_.at(node)->over;
  });
  if (held == nodes.end()) return;
  for (const Node& node : nodes) {
    const Doing doing = doing_of(*node.thread);
    if (!node.is_child() && !node.thread->ran &&
        (doing == Doing::waiting || doing == Doing::locking))
      add_join(node, {Join::Kind::result, *held});
  }
}

/// A thread that listens in the background holds nobody up, unless an actor waits for it.
void Waits::add_listeners(const std::vector<std::pair<Node, const Entry*>>& listeners) {
  for (const auto& [listener, entry] : listeners)
    for (const Actor& actor : listener.proc->actors) {
      const Node node(*listener.proc, &actor);
      if (doing_of(actor.thread) == Doing::waiting && !actor.thread.ran)
        add_join(node, {Join::Kind::result, listener});
      if (end_of(node) == listener) add_communication(listener, *entry, false);
    }
}

void Waits::find_missing(Wait& wait) const {
  if (!wait.over && wait.seconds < job_->evidence().patience) return;
  if (wait.kind == Wait::Kind::transfer) return find_other_end(wait);
  for (const auto& [rank, member] : wait.pg->members) {
    bool missing = member.making == nullptr;
    if (wait.kind == Wait::Kind::collective) {
      const Entry* theirs = member.find(wait.entry->sequence);
      // A collective is counted just before its entry is written.
      const bool is_inside = theirs == nullptr ? member.entered == wait.entry->sequence
                                               : theirs->state != State::finished;
      missing = member.entered < wait.entry->sequence || (is_lost(*member.proc) && is_inside);
    }
    if (missing) wait.missing.push_back(counterpart(*job_, *member.proc, wait));
  }
}

void Waits::find_other_end(Wait& wait) const {
  const Proc& waiter = *wait.waiters.front().proc;
  const auto& members = wait.pg->members;
  const bool from_any = wait.entry->peer < 0;
  auto [member, end] =
      from_any ? std::pair(members.begin(), members.end()) : members.equal_range(wait.entry->peer);
  for (; member != end; ++member) {
    const Proc& other = *member->second.proc;
    if (&other != &waiter &&
        (is_lost(other) || !answers(*job_, other, wait, waiter.ledger.groups.back().peer)))
      wait.missing.push_back(counterpart(*job_, other, wait));
  }
  // Any one of them would do, so one that is at work may yet send.
  const auto at_work = [&](const Node& node) { return is_busy(node) && of(node) == nullptr; };
  if (from_any && std::ranges::any_of(wait.missing, at_work)) wait.missing.clear();
}

/// Any rank may set a key. So its readers wait for those at work, or else for those that are held
/// up for reasons of their own. With neither, nobody will set it, and its readers are roots.
void Waits::add_stores() {
  std::map<const World*, Nodes> readers;
  for (const Proc& proc : job_->procs()) {
    const Node node = end_of(lead_of(proc));
    if (job_->world_of(proc) != nullptr && !is_lost(proc) && of(node) == nullptr &&
        activity_of(*job_, node) == Activity::storing)
      readers[job_->world_of(proc)].push_back(node);
  }
  for (const auto& [world, nodes] : readers) {
    Nodes at_work, held_up;
    for (const auto& [rank, proc] : *world) {
      const Node node = lead_of(*proc);
      const Activity doing = activity(node);
      if (is_lost(*proc))
        held_up.push_back(node);
      else if (of(node) == nullptr && doing != Activity::storing && is_busy(node) &&
               !is_exiting(*proc))
        (doing == Activity::working ? at_work : held_up).push_back(node);
    }
    if (at_work.empty() && held_up.empty()) continue;
    Wait& wait = waits_.emplace_back(Wait::Kind::store, nullptr, nullptr, nodes);
    for (const Node& node : nodes) {
      wait.seconds = std::max(wait.seconds, seconds_quiet(*node.proc));
      wait_of_[node] = &wait;
    }
    if (wait.seconds >= job_->evidence().patience)
      wait.missing = at_work.empty() ? held_up : at_work;
  }
}

Node Waits::end_of(Node node) const {
  for (auto join = joins_.find(node); join != joins_.end(); join = joins_.find(node))
    node = join->second.target;
  return node;
}

const Wait* Waits::of(const Node& node) const {
  const auto found = wait_of_.find(end_of(node));
  return found == wait_of_.end() ? nullptr : found->second;
}

Activity Waits::activity(const Node& node) const {
  const Activity own = activity_of(*job_, node);
  if (own == Activity::stream_behind || own == Activity::holding_gil) return own;
  for (auto join = joins_.find(node); join != joins_.end(); join = joins_.find(join->second.target))
    if (join->second.kind == Join::Kind::batch) return Activity::starved_of_data;
  return joins_.contains(node) ? activity_of(*job_, end_of(node)) : own;
}

const Wait* Waits::waiting_for(const Procs& procs) const {
  const Wait* longest = nullptr;
  for (const Proc* proc : procs)
    for (auto [at, end] = missed_by_.equal_range(proc); at != end; ++at)
      if (longest == nullptr || at->second->seconds > longest->seconds) longest = at->second;
  return longest;
}

Procs Waits::victims_of(const Procs& procs) const {
  Procs reached = procs;
  std::set<const Wait*> seen;
  for (std::size_t next = 0; next < reached.size(); ++next)
    for (auto [at, end] = missed_by_.equal_range(reached[next]); at != end; ++at)
      if (seen.insert(at->second).second)
        for (const Node& waiter : at->second->waiters) reached.push_back(waiter.proc);
  return {reached.begin() + std::ssize(procs), reached.end()};
}
}  // namespace viceroy::diagnose
