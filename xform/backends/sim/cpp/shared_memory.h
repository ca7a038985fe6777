// Tiles of shared memory. Tiles may overlap, so accesses are remembered by address.
#pragma once
#include "warps.h"

namespace xf_sim {

constexpr int MAX_TILES = 1024;  // a descriptor has ten spare bits to name its tile

void declare_shared(int bytes, int line) {
  self->line = line;
  if (bytes > machine.spec.shared_bytes) fail("the kernel declares %d bytes of shared memory and its launch %lld", bytes, machine.spec.shared_bytes);
  machine.declared_shared = bytes;
}

xf_tile declare_tile(int offset, int bytes, const char* name, int line) {
  int id = 0;
  for (const Tile& tile : machine.tiles) {
    if (tile.name == name && tile.offset == offset && tile.bytes == bytes) return {id};
    ++id;
  }
  self->line = line;
  if (offset < 0 || bytes < 0 || offset > machine.declared_shared - bytes)
    fail("out of bounds: tile '%s' is %d bytes from %d, in %d of shared memory", name, bytes, offset, machine.declared_shared);
  if (id == MAX_TILES) fail("the simulator allows %d shared tiles", MAX_TILES);
  machine.tiles.push_back({offset, bytes, name, 0});
  return {id};
}

static int shared_address(xf_tile id, int offset, int bytes, int alignment, Kind kind) {
  const Tile& tile = machine.tiles[id.id];
  if (offset < 0 || offset > tile.bytes - bytes)
    fail("out of bounds: %s of %d bytes at byte %d of '%s', which has %d", KIND_NAMES[kind], bytes, offset, tile.name, tile.bytes);
  if ((tile.offset + offset) & (alignment - 1))
    fail("misaligned: %s at byte %d of '%s' (address %d) needs a multiple of %d", KIND_NAMES[kind], offset, tile.name,
         tile.offset + offset, alignment);
  return tile.offset + offset;
}

static bool is_async_proxy(Kind kind) { return kind == WGMMA || kind == TMA_LOAD || kind == TMA_STORE; }
static bool is_asynchronous(Kind kind) { return kind == CP_ASYNC || is_async_proxy(kind); }
static uint16_t granule_mask(int address, int bytes) { return ((1u << bytes) - 1) << (address & (GRANULE - 1)); }

[[noreturn]] static void fail_shared(const char* problem, const Access& access, int address, const Access& other, const char* advice) {
  const Tile &tile = machine.tiles[access.tile], &other_tile = machine.tiles[other.tile];
  std::string alias = strcmp(tile.name, other_tile.name) ? text(" of '%s', in the same memory,", other_tile.name) : "";
  fail("%s: %s at byte %d of '%s' follows the %s%s by %s on line %d%s", problem, KIND_NAMES[access.kind], address - tile.offset,
       tile.name, KIND_NAMES[other.kind], alias.c_str(), agent_name(other.agent).c_str(), other.line, advice);
}

[[noreturn]] static void fail_unordered(const Access& access, int address, const Access& other) {
  if (other.time == IN_FLIGHT) fail_shared("missing wait", access, address, other, ", which is still in flight");
  fail_shared("data race", access, address, other, " with no barrier between them");
}

[[noreturn]] static void fail_unfenced(const Access& access, int address, const Access& other) {
  fail_shared("missing proxy fence", access, address, other, " with no xf_fence_async between them");
}

static Access new_access(const Observer& observer, Kind kind, int tile, int address, int bytes) {
  return {is_asynchronous(kind) ? IN_FLIGHT : machine.now, self->line, (uint16_t)observer.agent, granule_mask(address, bytes), (uint16_t)tile, kind};
}

static void check_read(const Granule& granule, const Observer& observer, const Access& access, int address) {
  for (const Access& write : granule.writes) {
    if (!(write.bytes & access.bytes)) continue;
    if (!observer.follows(write.agent, write.time)) fail_unordered(access, address, write);
    if (is_async_proxy(access.kind) && !is_async_proxy(write.kind) && !observer.follows_fence(write.agent, write.time))
      fail_unfenced(access, address, write);
  }
}

static void note_read(Block& block, const Observer& observer, Kind kind, int tile, int address, int bytes) {
  Granule& granule = block.shadow[address / GRANULE];
  Access access = new_access(observer, kind, tile, address, bytes);
  check_read(granule, observer, access, address);
  std::vector<Access>& reads = granule.reads;
  if (!reads.empty() && reads.back().agent == access.agent && reads.back().time == machine.now && access.time == machine.now) {
    reads.back().bytes |= access.bytes;
    return;
  }
  if (reads.size() == reads.capacity()) {
    auto is_implied = [&](const Access& read) {
      bool same_proxy = is_async_proxy(read.kind) == is_async_proxy(kind);
      return read.time < machine.settled || (same_proxy && !(read.bytes & ~access.bytes) && observer.follows(read.agent, read.time));
    };
    reads.erase(std::remove_if(reads.begin(), reads.end(), is_implied), reads.end());
    reads.reserve(2 * reads.size() + 2);
  }
  reads.push_back(access);
}

// An mbarrier arrival can overtake its thread's loads, and a TMA load can then overtake them too.
// A barrier of the whole cluster waits for loads, which is why settled ones can be forgotten.
static bool needs_fence_before_tma(const Access& earlier) {
  bool reads = earlier.kind == LOAD || earlier.kind == LDMATRIX;
  return !is_async_proxy(earlier.kind) && !(reads && earlier.time < machine.settled);
}

// Lanes that hold copies of a value may all store it: `repeats` says that the bytes do not change.
static void note_write(Block& block, const Observer& observer, Kind kind, int tile, int address, int bytes, bool repeats = false) {
  Granule& granule = block.shadow[address / GRANULE];
  Access access = new_access(observer, kind, tile, address, bytes);
  for (std::vector<Access>* earlier : {&granule.writes, &granule.reads}) {
    size_t kept = 0;
    for (Access& other : *earlier) {
      if (other.bytes & access.bytes && !observer.follows(other.agent, other.time) && !(repeats && other.kind == kind))
        fail_unordered(access, address, other);
      if (kind == TMA_LOAD && other.bytes && needs_fence_before_tma(other) && !observer.follows_fence(other.agent, other.time))
        fail_unfenced(access, address, other);
      other.bytes &= ~access.bytes;
      if (other.bytes && (earlier == &granule.writes || other.time >= machine.settled)) (*earlier)[kept++] = other;
    }
    earlier->resize(kept);
  }
  granule.writes.push_back(access);
}

// An asynchronous access is over. From now on it counts as the `witness`'s, which has waited for it.
static void note_landed(std::vector<Access>& accesses, int agent, int address, int bytes, int witness) {
  for (Access& access : accesses) {
    if (access.time != IN_FLIGHT || access.agent != agent || access.bytes != granule_mask(address, bytes)) continue;
    access.time = machine.now;
    access.agent = witness;
    return;
  }
}

// Faster than a call to memcpy with a size that the compiler cannot see.
static void copy_access(void* to, const void* from, int bytes) {
  switch (bytes) {
    case 16: memcpy(to, from, 16); break;
    case 8: memcpy(to, from, 8); break;
    case 4: memcpy(to, from, 4); break;
    case 2: memcpy(to, from, 2); break;
    default: memcpy(to, from, 1);
  }
}
static const char ZEROS[16] = {};

void load_shared(void* to, xf_tile tile, int offset, int bytes, bool ok, int line) {
  self->line = line;
  if (ok) {
    int address = shared_address(tile, offset, bytes, bytes, LOAD);
    note_read(*self->block, Observer(*self), LOAD, tile.id, address, bytes);
    copy_access(to, &self->block->memory[address], bytes);
    machine.counts.shared_read += bytes;
  } else {
    copy_access(to, ZEROS, bytes);
  }
  note_banks(tile, offset, bytes, true, ok);
}

void store_shared(const void* from, xf_tile tile, int offset, int bytes, bool ok, int line) {
  self->line = line;
  if (ok) {
    int address = shared_address(tile, offset, bytes, bytes, STORE);
    char* to = &self->block->memory[address];
    note_write(*self->block, Observer(*self), STORE, tile.id, address, bytes, !memcmp(to, from, bytes));
    copy_access(to, from, bytes);
    machine.counts.shared_written += bytes;
  }
  note_banks(tile, offset, bytes, false, ok);
}

}  // namespace xf_sim
