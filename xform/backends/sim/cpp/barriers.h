// Block, named and cluster barriers, and the register pool that warps wait on.
#pragma once
#include "warps.h"

namespace xf_sim {

// The last lane of a warp brings the whole warp to a barrier.
static void bring_warp(NamedBarrier& barrier, int threads, bool waits, const char* name) {
  Warp& warp = *self->warp;
  if (barrier.arrived && barrier.expected != threads)
    fail("%s counts %d threads here and %d in another warp", name, threads, barrier.expected);
  barrier.expected = threads;
  barrier.arrived += warp.size;
  barrier.arrivals.push_back({warp.agent, machine.now});
  for (int lane = 0; lane < warp.size; ++lane) release(warp.lanes[lane], barrier.gathering);
  if (waits) barrier.waiting.push_back(&warp);
  else wake(warp);
  if (barrier.arrived < threads) return waits ? suspend(name) : void();

  size_t cluster_warps = machine.blocks.size() * self->block->warps.size();
  if (barrier.waiting.size() == cluster_warps) machine.settled = machine.now;
  for (Warp* waiting : barrier.waiting) {
    for (int lane = 0; lane < waiting->size; ++lane) waiting->lanes[lane].clock = barrier.gathering.clock;
    wake(*waiting);
  }
  barrier.waiting.clear();
  barrier.gathering = {};
  barrier.arrived = 0;
  barrier.last_round.swap(barrier.arrivals);
  barrier.arrivals.clear();
  ++machine.counts.barriers;
}

void block_sync(int line) {
  if (converge("xf_barrier", nullptr, line)) bring_warp(self->block->barriers[0], machine.spec.threads, true, "xf_barrier");
}

void cluster_sync(int line) {
  if (converge("xf_cluster_sync", nullptr, line))
    bring_warp(machine.cluster_barrier, machine.spec.threads * machine.spec.cluster, true, "xf_cluster_sync");
}

void named_barrier(int id, int threads, bool waits, int line) {
  if (!converge("a named barrier", &id, line)) return;
  if (id < 0 || id > 15) fail("named barrier %d does not exist: they run from 0 to 15", id);
  if (threads <= 0 || threads % 32 || threads > machine.spec.threads)
    fail("named barrier %d counts %d threads, which is not whole warps of this block", id, threads);
  for (int lane = 0; lane < self->warp->size; ++lane)
    if (operands_of<int>(*self->warp, lane) != id) fail("divergent warp: its lanes name different barriers");
  NamedBarrier& barrier = self->block->barriers[id];
  Observer observer(*self->warp);
  for (const Arrival& arrival : barrier.arrivals)
    if (arrival.agent == observer.agent) fail("barrier phase: this warp comes to named barrier %d twice before it completes", id);
  for (const Arrival& arrival : barrier.last_round)
    if (!observer.follows(arrival.agent, arrival.time))
      fail("barrier phase: this warp can come to named barrier %d before %s has come to its last round", id, agent_name(arrival.agent).c_str());
  bring_warp(barrier, threads, waits, "a named barrier");
}

static void note_warpgroup_instruction(Warp& warp, xf_u64 detail) {
  if (self->index / 128 * 128 + 128 > machine.spec.threads) fail("%s needs a whole warpgroup of 128 threads", warp.collective);
  warp.group_history = (warp.group_history * 1000003 + warp.line) * 1000003 + detail;
}

void set_registers(int count, bool growing, int line) {
  collective("setmaxnreg", count, line, [&](Warp& warp) {
    Block& block = *self->block;
    note_warpgroup_instruction(warp, count);
    if (count < 24 || count > 256 || count % 8) fail("setmaxnreg takes a multiple of 8 from 24 to 256, not %d", count);
    if (growing ? count < warp.registers : count > warp.registers)
      fail("setmaxnreg cannot %s from %d registers to %d", growing ? "grow" : "shrink", warp.registers, count);
    while (block.free_registers < count - warp.registers) {
      block.growing.push_back(self);
      suspend("setmaxnreg, for registers that no warp gives up");
    }
    block.free_registers -= count - warp.registers;
    warp.registers = count;
    machine.ready.insert(machine.ready.end(), block.growing.begin(), block.growing.end());
    block.growing.clear();
  });
}

}  // namespace xf_sim
