// Happens-before. A race is found from these clocks, whatever order the threads happened to run in.
#pragma once
#include "state.h"

namespace xf_sim {

static void join(Clock& into, const Clock& other) {
  for (size_t i = 0, count = into.seen.size(); i < count; ++i) {
    into.seen[i] = std::max(into.seen[i], other.seen[i]);
    into.fenced[i] = std::max(into.fenced[i], other.fenced[i]);
  }
}

// A thread vouches for its warp's collectives too, since none of them can finish without it.
static void release(const Thread& thread, Gathering& gathering) {
  if (!gathering.clock) gathering.clock = std::make_shared<Clock>(*thread.clock);
  else if (gathering.last_joined != thread.clock) join(*gathering.clock, *thread.clock);
  if (gathering.last_joined != thread.clock) gathering.last_joined = thread.clock;
  Clock& clock = *gathering.clock;
  ++machine.now;
  for (int agent : {thread.agent, thread.warp->agent}) {
    clock.seen[agent] = machine.now;
    clock.fenced[agent] = std::max(clock.fenced[agent], thread.fence_time);
  }
}

static void acquire(const ClockRef& published, ClockMemo& memo) {
  if (memo.from != self->clock) {
    auto joined = std::make_shared<Clock>(*self->clock);
    join(*joined, *published);
    memo = {self->clock, joined};
  }
  self->clock = memo.to;
}

void fence_async() {
  ClockMemo& memo = machine.fence_memo;
  if (memo.from != self->clock) memo = {self->clock, std::make_shared<Clock>(Clock{self->clock->seen, self->clock->seen})};
  self->clock = memo.to;
  self->fence_time = ++machine.now;
}

// Who makes an access: a thread, or a warp, which knows only what all its lanes know.
struct Observer {
  int agent, warp_agent, clock_count = 1;
  Time fence_time;
  const Clock* clocks[MAX_LANES];

  explicit Observer(const Thread& thread) : agent(thread.agent), warp_agent(thread.warp->agent), fence_time(thread.fence_time) {
    clocks[0] = thread.clock.get();
  }
  explicit Observer(const Warp& warp) : Observer(warp.lanes[0]) {
    agent = warp_agent;
    for (int lane = 1; lane < warp.size; ++lane) {
      const Thread& thread = warp.lanes[lane];
      fence_time = std::min(fence_time, thread.fence_time);
      if (thread.clock.get() != clocks[clock_count - 1]) clocks[clock_count++] = thread.clock.get();
    }
  }
  bool is(int other) const { return other == agent || other == warp_agent; }
  bool follows(int other, Time time) const {
    if (is(other)) return time != IN_FLIGHT;
    for (int i = 0; i < clock_count; ++i)
      if (time >= clocks[i]->seen[other]) return false;
    return true;
  }
  bool follows_fence(int other, Time time) const {
    if (is(other) && time < fence_time) return true;
    for (int i = 0; i < clock_count; ++i)
      if (time >= clocks[i]->fenced[other]) return false;
    return true;
  }
};

}  // namespace xf_sim
